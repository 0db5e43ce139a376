"""Stuck groups are explained, deadlocks are caught early, and slow groups are left alone."""

import asyncio
import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import GroupError, GroupSpec, Phase, Timeouts
from coordinator.control.api.group import run_script
from coordinator.system.cgroup import memory_cgroup
from tests.contract.launchers import PROCESSES, on

QUICK = Timeouts(deadlock=0.3)
#: Long enough for the detector to have fired twice over under `QUICK`.
PAUSE = 1.7
SO_ATTACH_FILTER, SO_MAX_PACING_RATE = 26, 47


def on_processes(*usual):
    """An abort would cost the pooled actors their lives, so only some tests run on them too."""
    return on(*usual, among=PROCESSES)


def imported(ctx):
    """As an earlier phase, it keeps the import of this module out of a short deadline."""


IMPORT = Phase("import", imported, after="launch")


async def failure_in_phase(launcher, run, *, before=None, name="load"):
    spec = GroupSpec(4, timeouts=Timeouts(phases={name: 1}))
    phases = [IMPORT, Phase("load", run, before=before)]
    with pytest.raises(GroupError) as caught:
        await coordinator.start(spec, phases=phases, launcher=launcher)
    return caught.value


async def failure_in_call(launcher, target, timeouts=QUICK, **spec):
    spec = GroupSpec(**{"world_size": 4, **spec}, timeouts=timeouts)
    async with coordinator.start(spec, launcher=launcher) as group:
        with pytest.raises(GroupError) as caught:
            await group.call(target)
    return caught.value


def reduce(ctx, **options):
    tensor = torch.ones(4)
    dist.all_reduce(tensor, **options)
    return tensor[0].item()


# Slow


@on_processes("hosts")
async def test_a_slow_loader_that_reports_progress_lives_and_is_named_as_awaited(
    launcher, tmp_path
):
    def load_weights(ctx):
        while ctx.rank == 2 and not (tmp_path / "seen").exists():
            ctx.progress("another shard")
            time.sleep(0.1)
        dist.barrier()

    waiting = []

    def on_event(event):
        if event.kind == "waiting" and event.phase == "load":
            waiting.append(event.message)
            (tmp_path / "seen").touch()

    spec = GroupSpec(4, timeouts=Timeouts(phases={"load": 1.5}, deadlock=0.3))
    phases = [IMPORT, Phase("load", load_weights)]
    async with coordinator.start(
        spec, phases=phases, launcher=launcher(4), on_event=on_event
    ) as group:
        assert await group.call(reduce) == [4] * 4
    assert waiting[0].startswith("waiting for rank 2: rank 2 is in load_weights (test_hangs.py:")
    assert "ranks 0-1,3 wait in barrier" in waiting[0]


# Stuck


def sleeps(path):
    time.sleep(600)


def waits_on_a_stale_lock(path):
    path.touch()
    filelock.SoftFileLock(path).acquire()


def holds_the_gil(path):
    ctypes.PyDLL(None).pause()


def is_stopped(path):
    os.kill(os.getpid(), signal.SIGSTOP)


@on_processes("local", "hosts")
@pytest.mark.parametrize(
    ("stick", "shown"),
    [
        (sleeps, ["in sleeps: time.sleep(600)"]),
        (waits_on_a_stale_lock, ["in waits_on_a_stale_lock", "hint: It waits for a lock file"]),
        (holds_the_gil, ["in holds_the_gil: ctypes.PyDLL", "holding the GIL"]),
        (is_stopped, ["rank 2 is stopped", "SIGCONT"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_the_stuck_rank_alone_is_blamed_with_its_stack_or_state(
    launcher, tmp_path, stick, shown
):
    def load(ctx):
        if ctx.rank == 2:
            ctx.progress("opening the cache")
            print("so far so good", flush=True)
            stick(tmp_path / "cache.lock")
        dist.barrier()

    error = await failure_in_phase(launcher(4), load)
    assert (error.kind, error.phase, error.ranks) == ("timeout", "load", (2,))
    last_words = ["last progress: opening the cache", "last output: so far so good"]
    for expected in (*shown, *last_words, "ranks 0-1,3 wait in barrier"):
        assert expected in str(error)
    assert "/coordinator/rank/" not in str(error)
    data = json.loads(json.dumps(error.to_dict()))
    assert [rank["waiting_in"] for rank in data["evidence"]] == ["barrier"] * 2 + [None, "barrier"]


async def test_a_suspended_coroutine_is_shown_where_it_waits(local):
    async def fetch():
        await asyncio.Event().wait()

    async def load(ctx):
        await fetch() if ctx.rank == 2 else dist.barrier()

    error = await failure_in_phase(local, load)
    assert error.ranks == (2,)
    assert "rank 2 is in fetch (test_hangs.py:" in error.summary


def joins_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dist.barrier).result()


@pytest.mark.parametrize(
    ("enter", "instead"),
    [
        pytest.param(joins_a_thread, lambda: None, id="joined, and one has finished"),
        pytest.param(
            lambda: asyncio.to_thread(dist.barrier),
            lambda: time.sleep(600),
            id="awaited, and one sleeps",
        ),
    ],
)
async def test_ranks_that_wait_on_another_thread_are_victims_too(local, enter, instead):
    error = await failure_in_phase(local, lambda ctx: instead() if ctx.rank == 2 else enter())
    assert error.ranks == (2,), error
    assert "ranks 0-1,3 wait in barrier #3 of group 'world' on another thread" in error.summary


def set_on_connections(option, value):
    """Sets a socket option on this rank's connections to other ranks."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with socket.socket(fileno=os.dup(fd)) as sock:
                    tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
                    if tcp and sock.getpeername()[1] != int(os.environ["MASTER_PORT"]):
                        sock.setsockopt(socket.SOL_SOCKET, option, value)


def lose_all_packets(ctx):
    """As a firewall would."""
    ctx.store.set(f"connected/{ctx.rank}", "")
    ctx.store.wait([f"connected/{rank}" for rank in range(ctx.world_size)])
    drop = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF for "return 0".
    set_on_connections(SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop)))


@on_processes("local")
async def test_a_warm_up_that_all_enter_and_none_leaves_has_no_culprit(launcher):
    error = await failure_in_phase(launcher(4), lose_all_packets, before="warmup", name="warmup")
    assert (error.kind, error.phase, error.ranks) == ("timeout", "warmup", ())
    assert "no culprit" in error.summary
    assert "GLOO_SOCKET_IFNAME" in str(error)


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 64 MiB, inside this process's own."""
    if (own := memory_cgroup()) is None:
        pytest.skip("this process is in no memory cgroup")
    folder = own / f"coordinator-test-{os.getpid()}"
    with contextlib.ExitStack() as undo:
        try:
            folder.mkdir()
            undo.callback(folder.rmdir)
            v2 = (folder / "memory.max").exists()
            (folder / ("memory.max" if v2 else "memory.limit_in_bytes")).write_text(str(64 << 20))
        except OSError as error:
            pytest.skip(f"needs a memory cgroup that it may write to: {error}")
        with contextlib.suppress(OSError):
            (folder / ("memory.swap.max" if v2 else "memory.swappiness")).write_text("0")
        yield folder


@on_processes("local")
async def test_an_oom_kill_is_reported_only_with_the_cgroups_word_for_it(launcher, small_cgroup):
    def overeat(ctx):
        if ctx.rank == 2:
            Path(small_cgroup, "cgroup.procs").write_text(str(os.getpid()))
            torch.ones(64 << 20)
        dist.barrier()

    error = await failure_in_call(launcher(4), overeat)
    assert (error.kind, error.ranks, error.signal) == ("exit", (2,), signal.SIGKILL)
    assert "OOM killer" in str(error)
    killed = await failure_in_call(launcher(4), lambda ctx: ctx.rank or os.kill(os.getpid(), 9))
    assert killed.signal == signal.SIGKILL
    assert "OOM" not in str(killed)


# Deadlocked


def skips(ctx):
    if ctx.rank != 2:
        reduce(ctx)


def enters_another(ctx):
    dist.broadcast(torch.ones(4), 0) if ctx.rank == 2 else reduce(ctx)


@on_processes("local", "ray")
async def test_a_skipped_collective_ends_the_call_long_before_its_timeout(launcher):
    error = await failure_in_call(launcher(4), skips, Timeouts())
    assert (error.kind, error.phase, error.ranks) == ("deadlock", "call", (2,))
    assert "rank 2 has finished while ranks 0-1,3 wait in all_reduce #" in error.summary
    assert "of group 'world'" in error.summary


@on("hosts", "actors")
async def test_a_different_collective_is_reported_with_each_sides_operation(launcher):
    error = await failure_in_call(launcher(3), enters_another, Timeouts(), world_size=3)
    assert (error.kind, error.ranks) == ("deadlock", (2,))
    assert "rank 2 calls broadcast, ranks 0-1 call all_reduce, as collective #" in error.summary


async def test_a_deadlock_in_a_phase_is_caught_too(local):
    spec = GroupSpec(4, timeouts=QUICK)
    with pytest.raises(GroupError) as caught:
        await coordinator.start(spec, phases=[Phase("load", skips)], launcher=local)
    assert (caught.value.kind, caught.value.phase, caught.value.ranks) == ("deadlock", "load", (2,))


def skips_the_fast_path(ctx):
    if ctx.rank != 2:
        ctx.tp.all_reduce(torch.ones(4))
    dist.barrier()


async def skips_a_subgroup_in_a_coroutine(ctx):
    group = dist.new_group([1, 2, 3])
    if ctx.rank in (1, 3):
        reduce(ctx, group=group)
    dist.barrier()


def skips_beside_idle_threads(ctx):
    from concurrent.futures import ThreadPoolExecutor

    from tqdm import tqdm

    ctx.state["pool"] = ThreadPoolExecutor()
    list(tqdm(ctx.state["pool"].map(abs, range(3)), leave=False))
    assert any("TMonitor" in type(thread).__name__ for thread in threading.enumerate())
    skips(ctx)


def skips_what_others_await(ctx):
    if ctx.rank != 2:
        work = dist.all_reduce(torch.ones(4), async_op=True)
        work.wait()


def never_sends(ctx):
    if ctx.rank == 3:
        dist.recv(torch.ones(4), 2)


def never_sends_within_a_subgroup(ctx):
    group = dist.new_group([2, 3])
    if ctx.rank == 3:
        dist.recv(torch.ones(4), group=group, group_src=0)


def never_sends_to_who_takes_any_source(ctx):
    group = dist.new_group([2, 3])
    if ctx.rank == 3:
        dist.recv(torch.ones(4), group=group)


def skips_new_group(ctx):
    if ctx.rank != 2:
        dist.new_group([1, 2, 3])


def has_one_batch_fewer(ctx):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    ctx.state["model"] = model
    for _ in range(2 if ctx.rank == 2 else 3):
        model(torch.ones(2)).sum().backward()


def never_wraps_its_model(ctx):
    if ctx.rank != 2:
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))


def skips_a_functional_collective(ctx):
    from torch.distributed import _functional_collectives as functional

    if ctx.rank != 2:
        functional.all_reduce(torch.ones(4, requires_grad=True), "sum", ctx.world.group).wait()


def skips_in_a_private_group(ctx):
    for _ in range(200):  # Until the recorder has forgotten the world's last collective.
        reduce(ctx, group=ctx.dp.group)
    if ctx.rank != 2:
        reduce(ctx, group=ctx.world.group)


@pytest.mark.parametrize(
    ("program", "spec"),
    [
        (skips_the_fast_path, {}),
        (skips_a_subgroup_in_a_coroutine, {}),
        (skips_beside_idle_threads, {}),
        (skips_what_others_await, {}),
        (never_sends, {}),
        (never_sends_within_a_subgroup, {}),
        (never_sends_to_who_takes_any_source, {}),
        (skips_new_group, {}),
        (skips_in_a_private_group, {"process_group": "private"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_each_way_to_deadlock_names_the_rank_at_fault(local, program, spec):
    error = await failure_in_call(local, program, Timeouts(deadlock=0.3, call=30), **spec)
    assert (error.kind, error.ranks) == ("deadlock", (2,)), error


@pytest.mark.parametrize(
    "program", [skips_a_functional_collective, has_one_batch_fewer, never_wraps_its_model]
)
async def test_a_deadlock_inside_ddp_or_a_functional_collective_names_its_rank(compiling, program):
    error = await failure_in_call(compiling, program, Timeouts(deadlock=0.3, call=30), world_size=3)
    assert (error.kind, error.ranks) == ("deadlock", (2,)), error


async def test_a_stream_that_yields_on_the_wrong_side_of_a_collective_is_told_so(local):
    def tokens(ctx):
        if ctx.rank == 2:
            yield
        yield reduce(ctx)

    async with coordinator.start(GroupSpec(3, timeouts=QUICK), launcher=local) as group:
        with pytest.raises(GroupError, match="goes past a yield") as caught:
            await anext(group.stream(tokens))
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (2,))


async def test_a_script_rank_that_leaves_before_the_rendezvous_is_a_deadlock(local):
    def script(ctx):
        if ctx.rank != 2:
            dist.init_process_group("gloo")

    spec = GroupSpec(4, process_group="none", timeouts=Timeouts(deadlock=0.3, call=30))
    async with coordinator.start(spec, launcher=local) as group:
        with pytest.raises(GroupError) as caught:
            await run_script(group, script)
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (2,))


@pytest.mark.parametrize("size", [4000, 4], ids=["too large", "too small"])
async def test_unequal_sizes_blame_the_odd_rank_whoever_gloo_aborts(local, size):
    def program(ctx):
        dist.all_reduce(torch.ones(size if ctx.rank == 2 else 400))

    error = await failure_in_call(local, program)
    assert (error.kind, error.ranks) == ("mismatch", (2,)), error
    assert "Float[4" in error.summary


@pytest.mark.parametrize("size", [28, pytest.param(64, marks=pytest.mark.long)])
async def test_a_hang_of_more_ranks_than_a_screen_has_lines_fits_on_one(local, size):
    def program(ctx):  # They wait on the store because so many take long to connect with gloo.
        if ctx.rank == 2:
            time.sleep(600)
        ctx.store.wait(["loaded"])

    timeouts = Timeouts(call=3)
    error = await failure_in_call(local, program, timeouts, world_size=size, process_group="none")
    assert (error.kind, error.ranks) == ("timeout", (2,))
    assert f"ranks 0-1,3-{size - 1}" in error.summary
    assert sum(-(-len(line) // 100) for line in str(error).splitlines()) <= 24


# Healthy


async def computes_first(group):
    def program(ctx):
        until = time.monotonic() + PAUSE
        while ctx.rank == 2 and time.monotonic() < until:
            sum(range(1000))
        return reduce(ctx)

    assert await group.call(program) == [4] * 4


async def overlaps_collectives(group):
    def begin(ctx):
        if ctx.rank == 3:
            time.sleep(PAUSE)
        tensor = torch.ones(4)
        ctx.state["sum"] = dist.all_reduce(tensor, async_op=True), tensor
        return None if ctx.rank == 2 else end(ctx)

    def end(ctx):
        work, tensor = ctx.state["sum"]
        work.wait()
        return tensor[0].item()

    assert await group.call(begin) == [4, 4, None, 4]
    assert await group.call(end) == [4] * 4


async def enters_groups_in_two_orders(group):
    def program(ctx):
        if ctx.rank == 2:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            time.sleep(PAUSE)
        reduce(ctx, group=ctx.world.cpu_group)
        return work.wait() if ctx.rank == 2 else reduce(ctx)

    assert await group.call(program) == [4, 4, True, 4]


async def joins_from_a_timer(group):
    def program(ctx):
        return threading.Timer(PAUSE, reduce, [ctx]).start() if ctx.rank == 2 else reduce(ctx)

    assert await group.call(program) == [4, 4, None, 4]


async def joins_from_the_loop(group):
    async def program(ctx):
        if ctx.rank != 2:
            return reduce(ctx)
        asyncio.get_running_loop().call_later(PAUSE, reduce, ctx)

    assert await group.call(program) == [4, 4, None, 4]


async def sends_in_a_queued_call(group):
    def receive(ctx):
        return dist.recv(torch.ones(4), 0) if ctx.rank == 1 else None

    def send(ctx):
        if ctx.rank == 0:
            time.sleep(PAUSE)
            dist.send(torch.ones(4), 1)

    first, _ = await asyncio.gather(group.call(receive), group.call(send))
    assert first == [None, 0, None, None]


async def leaves_a_long_isend_behind(group):
    def program(ctx):
        tensor = torch.zeros(6 << 20, dtype=torch.uint8)
        if ctx.rank == 0:
            set_on_connections(SO_MAX_PACING_RATE, int(len(tensor) / (PAUSE + 0.5)))
            ctx.state["sending"] = dist.isend(tensor.fill_(7), 1), tensor
        if ctx.rank == 1:
            dist.recv(tensor, 0)
        return tensor[-1].item()

    assert await group.call(program) == [7, 7, 0, 0]


async def calls_one_subset_and_then_the_rest(group):
    early = asyncio.wrap_future(group.options(ranks=[0, 1, 3]).submit(reduce))
    await asyncio.wait([early], timeout=PAUSE)
    assert await group.options(ranks=[2]).call(reduce) == [4]
    assert await early == [4] * 3


async def goes_on_in_a_subgroup_after_a_recoverable_error(group):
    def program(ctx):
        rest = dist.new_group([1, 2, 3])
        if ctx.rank == 0:
            raise ValueError("a bad request")
        until, more = time.monotonic() + PAUSE, torch.ones(1)
        while more.item():
            dist.all_reduce(more.fill_(time.monotonic() < until), group=rest)

    with pytest.raises(coordinator.CallError, match="a bad request"):
        await group.options(recover=(ValueError,)).call(program)


async def waits_for_a_later_call_after_a_recoverable_error(group):
    def receive(ctx):
        if ctx.rank == 0:
            raise ValueError("a bad request")
        dist.recv(torch.ones(4), 2)

    early = asyncio.wrap_future(group.options(ranks=[0, 1], recover=(ValueError,)).submit(receive))
    await asyncio.wait([early], timeout=PAUSE)
    await group.options(ranks=[2]).call(lambda ctx: dist.send(torch.ones(4), 1))
    with pytest.raises(coordinator.CallError, match="a bad request"):
        await early


AWKWARD = (
    computes_first,
    overlaps_collectives,
    enters_groups_in_two_orders,
    joins_from_a_timer,
    joins_from_the_loop,
    sends_in_a_queued_call,
    leaves_a_long_isend_behind,
    calls_one_subset_and_then_the_rest,
    goes_on_in_a_subgroup_after_a_recoverable_error,
    waits_for_a_later_call_after_a_recoverable_error,
)


@pytest.mark.parametrize("program", AWKWARD)
async def test_an_awkward_but_healthy_program_is_never_aborted(local, program):
    async with coordinator.start(GroupSpec(4, timeouts=QUICK), launcher=local) as group:
        await program(group)


@on("local", "ray", "actors")
async def test_inspecting_a_live_group_shows_where_it_is_and_does_no_harm(launcher, tmp_path):
    def program(ctx):
        while ctx.rank == 2 and not (tmp_path / "seen").exists():
            time.sleep(0.01)
        return reduce(ctx)

    async with coordinator.start(GroupSpec(3), launcher=launcher(3)) as group:
        assert str(await group.inspect()).startswith("ranks 0-2 have finished")
        call = asyncio.wrap_future(group.submit(program))
        settled = r"rank 2 is in program .* ranks 0-1 wait in all_reduce #"
        while not re.search(settled, str(seen := await group.inspect())):
            await asyncio.sleep(0.05)
        assert seen.to_dict()["evidence"][2]["stack"][0]["function"] == "program"
        (tmp_path / "seen").touch()
        assert await call == [3] * 3
