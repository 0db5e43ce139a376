import asyncio
import os
import resource
import subprocess
from functools import partial

import psutil
import pytest

from coordinator import CallError, GroupSpec, Supervisor
from tests.control.supervision.support import (
    SPEC,
    Model,
    all_kept_files,
    die,
    kept_files,
    kill,
    note,
    noted,
    pids,
)
from tests.support import Events, caller, hang, wait_until, wait_until_dead

ALONE = GroupSpec(1, process_group="none")


def assorted():
    import torch

    torch.manual_seed(0)
    whole = torch.randn(6, 8)
    tied = torch.nn.Parameter(torch.randn(4, 3))
    tied.is_sharded = True
    return {
        "empty": [torch.empty(0), torch.empty(0)],
        "layers": [{"rows": whole[2:4], "columns": whole[:, 1:3], "turned": whole.T}],
        "types": [whole.to(kind) for kind in (torch.bfloat16, torch.int8, torch.bool)],
        "odd": (
            torch.tensor(7),
            torch.empty(0, 3),
            torch.ones(1).expand(2, 5),
            whole.cfloat().conj(),
        ),
        "tied": [tied, tied],
        "note": "text",
    }


def compare_assorted(ctx):
    import torch

    kept, built = ctx.keep("assorted", assorted), assorted()
    assert kept.pop("note") == built.pop("note")
    (ours, shape), (theirs, expected) = map(torch.utils._pytree.tree_flatten, (kept, built))
    assert shape == expected
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == other.dtype and torch.equal(one, other)
    assert kept["tied"][0] is kept["tied"][1]
    assert isinstance(kept["tied"][0], torch.nn.Parameter)
    assert isinstance(kept["odd"], tuple)
    assert kept["tied"][0].is_sharded
    assert kept["empty"][0] is not kept["empty"][1]


def keep_ones(ctx, key, log=None, size=4):
    import torch

    return float(ctx.keep(key, lambda: (log and note(log, key)) or torch.ones(size)).sum())


async def test_any_nesting_dtype_and_layout_comes_back_equal(local):
    async with Supervisor(ALONE, launcher=local) as supervisor:
        await supervisor.call(compare_assorted)
        await supervisor.group.abort()
        await supervisor.call(compare_assorted)


async def test_outside_a_supervisor_it_only_builds(start_group, tmp_path):
    group = await start_group(ALONE)
    for _ in range(2):
        await group.call(keep_ones, "a", tmp_path / "log")
    assert noted(tmp_path / "log") == ["a", "a"]


async def test_the_standby_maps_the_same_memory_and_other_supervisors_do_not(local, tmp_path):
    worker = partial(Model, log=tmp_path / "log")
    async with Supervisor(SPEC, worker=worker, launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        files = kept_files(pids(supervisor.status()))
        assert len(files) == 2
        assert kept_files(pids(supervisor.standbys[0])) == files
        async with Supervisor(SPEC, worker=worker, launcher=local) as other:
            await other.ready()
            assert files.isdisjoint(kept_files(pids(other.status())))


async def test_a_build_that_was_cut_short_is_never_seen(local, tmp_path):
    class DiesWhenWritten:
        def __reduce__(self):
            die()

    def worker(ctx):
        import torch

        def build():
            note(log := tmp_path / "log", "build")
            turn = len(noted(log))
            ending = {1: die, 2: DiesWhenWritten, 3: lambda: 1 / 0}.get(turn, list)
            return [torch.full((4,), turn), ending()]

        return ctx.keep("weights", build)

    async with Supervisor(ALONE, worker=worker, launcher=local, backoff=0) as supervisor:
        assert await supervisor.call(lambda ctx: ctx.worker[0].tolist()) == [[4] * 4]


@pytest.mark.long
async def test_what_no_group_uses_is_freed_and_all_goes_with_the_supervisor(local, tmp_path):
    before, worker = all_kept_files(), partial(Model, log=tmp_path / "log")
    async with Supervisor(SPEC, worker=worker, launcher=local, standby=1) as supervisor:
        for version in (2, 3):
            await supervisor.ready(standby=True)
            kill(supervisor.status())
            await supervisor.replace(worker=partial(worker, version=version))
            used = kept_files(pids(supervisor.status()))
            await asyncio.to_thread(wait_until, lambda: all_kept_files() - before == used)  # noqa: B023
    await asyncio.to_thread(wait_until, lambda: all_kept_files() <= before)


async def test_what_a_call_has_kept_is_there_for_the_next_group(local, tmp_path):
    async with Supervisor(ALONE, launcher=local, standby=1) as supervisor:
        for _ in range(3):
            assert await supervisor.call(keep_ones, "adapter", tmp_path / "log") == [4]
            await (await supervisor.ready(standby=True)).abort()
    assert noted(tmp_path / "log") == ["adapter"]


async def test_a_call_does_not_hang_with_another_groups_build(local):
    def stuck(ctx):
        ctx.keep("key", lambda: ctx.progress("building") or hang())

    def impatiently(ctx):
        from coordinator.rank.keep import client

        client._USUAL_WAIT, client._SERVING_WAIT = 0.1, 0.2
        return keep_ones(ctx, "key")

    async with Supervisor(ALONE, launcher=local, on_event=(events := Events())) as supervisor:
        replacing = asyncio.ensure_future(supervisor.replace(worker=stuck))
        await asyncio.to_thread(events.wait_for, "progress")
        assert await supervisor.call(impatiently) == [4]
        replacing.cancel()


def test_it_needs_no_room_in_dev_shm_and_all_goes_when_the_caller_is_killed(tmp_path):
    mount = "mount -t tmpfs -o size=64k none /dev/shm"
    small_shm = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = f"""
        import asyncio, functools
        from tests.control.supervision.support import SPEC, Model

        async def main():
            worker = functools.partial(Model, log="{tmp_path}/log", size=1 << 22)
            async with coordinator.Supervisor(SPEC, worker=worker) as supervisor:
                await (await supervisor.ready()).abort()
                await supervisor.ready()
                print("ready")
                await supervisor.wait()

        asyncio.run(main())
    """
    with caller(source, under=small_shm) as process:
        assert process.stdout.readline() == "ready\n"
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert len(kept_files(family)) == 2
        process.kill()
        wait_until_dead(family)


def keep_more_than_there_is(ctx):
    import torch

    ctx.keep("huge", lambda: torch.zeros(1).expand(psutil.virtual_memory().total * 4))


def keep_past_a_limit(ctx):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        keep_ones(ctx, "huge", size=1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def keep_sparse(ctx):
    import torch

    ctx.keep("huge", lambda: {"w": torch.empty(2, device="meta")})


async def test_what_cannot_be_kept_is_a_clear_error_and_leaves_the_key_free(local):
    mistakes = {
        keep_more_than_there_is: r"MemoryError: ctx.keep\('huge'\) needs \d+ MiB .* MiB left",
        keep_past_a_limit: r"MemoryError: ctx.keep\('huge'\) needs 5 MiB",
        keep_sparse: "TypeError: .* CPU tensors, not a Tensor on meta",
        lambda ctx: ctx.keep(1, os.getpid): "TypeError: keep.. takes a string and a function",
    }
    async with Supervisor(ALONE, launcher=local) as supervisor:
        for work, words in mistakes.items():
            with pytest.raises(CallError, match=words):
                await supervisor.options(recover=(MemoryError, TypeError)).call(work)
        assert await supervisor.call(keep_ones, "huge") == [4]
