"""Nothing outlives a group."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import signal
import threading

import anyio
import psutil
import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Local, Phase, Timeouts
from coordinator.control.engine.loop import CoordinatorLoop
from tests.support import (
    PATIENCE,
    Events,
    caller,
    existing,
    family,
    hang,
    pids_of,
    start_daemon,
    wait_until,
    wait_until_dead,
    world_sum,
)


@pytest.mark.parametrize("name", ["agent", "keeper", "template"])
def test_killing_a_process_of_ours_leaves_nothing_and_tells_the_caller(name):
    with coordinator.start_blocking(GroupSpec(2)) as group:
        daemons = group.call(start_daemon)
        ours = family(pids_of(group)[0])
        os.kill(ours[f"coord-{name}"], signal.SIGKILL)
        with pytest.raises(GroupError, match=name):
            group.wait()
    assert not existing([*daemons, *pids_of(group)])
    wait_until_dead(ours.values())


def test_killing_the_store_leaves_nothing_of_its_group_and_tells_the_caller(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        daemons = group.call(start_daemon)
        os.kill(store := family(pids_of(group)[0])["coord-store"], signal.SIGKILL)
        with pytest.raises(GroupError, match="store"):
            group.wait()
    assert not existing([store, *daemons, *pids_of(group)])


def test_killing_the_caller_leaves_no_process_or_segment_even_if_it_has_forked():
    source = """
        import json, os, sys
        from tests.control.engine.test_survivors import make_a_segment

        group = coordinator.start_blocking(coordinator.GroupSpec(2))
        segments = group.call(make_a_segment)
        pids = [*group.call(start_daemon), *family(pids_of(group)[0]).values()]
        if os.fork():
            print(json.dumps([pids, segments]))
        sys.stdin.read()
        os._exit(0)
    """
    with caller(source) as process:
        pids, segments = json.loads(process.stdout.readline())
        assert all(map(os.path.exists, segments))
        process.kill()
        wait_until_dead(pids)
        wait_until(lambda: not any(map(os.path.exists, segments)))


def test_a_clean_close_on_a_warm_launcher_sweeps_up_daemons(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        daemons = group.call(start_daemon)
        assert existing(daemons) == daemons
    assert not existing([*daemons, *pids_of(group)])


@pytest.mark.long
def test_a_warm_launcher_outlives_its_template_and_its_agent():
    with Local() as launcher:
        for name in ("coord-template", "coord-agent", None):
            with coordinator.start_blocking(GroupSpec(1), launcher=launcher) as group:
                ours = family(pids_of(group)[0])
            if name:
                os.kill(ours[name], signal.SIGKILL)
                wait_until_dead([ours[name]])
    assert not existing(ours.values())


def test_a_stopped_agent_is_reported_and_removed():
    with coordinator.start_blocking(GroupSpec(1, timeouts=Timeouts(heartbeat=2))) as group:
        ours = family(pids_of(group)[0])
        os.kill(ours["coord-agent"], signal.SIGSTOP)
        with pytest.raises(GroupError, match="heartbeat") as caught:
            group.wait()
    assert caught.value.kind == "unreachable" and not existing(ours.values())


@pytest.mark.parametrize(("stage", "presses"), [("start", 1), ("call", 5), ("close", 1)])
def test_ctrl_c_reaches_only_the_caller_and_ends_everything(stage, presses):
    source = f"""
        import json, os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stall(ctx, stage):
            if stage == {stage!r}:
                ctx.progress(json.dumps(list(family(os.getpid()).values())))
                hang()

        class Worker:
            def __init__(self, ctx):
                self.ctx = ctx
                stall(ctx, "start")

            def close(self):
                stall(self.ctx, "close")

        def show(event):
            if event.kind == "progress" and event.rank == 0:
                print(event.message)

        spec = coordinator.GroupSpec(2)
        with coordinator.start_blocking(spec, worker=Worker, on_event=show) as group:
            group.call(stall, "call")
    """
    with caller(source, start_new_session=True) as process:
        pids = json.loads(process.stdout.readline())
        for _ in range(presses):
            os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGINT and "[rank" not in err
    wait_until_dead(pids)


@pytest.mark.parametrize("how", ["asyncio", "anyio"])
async def test_cancelling_a_start_kills_and_reaps(local, how):
    events = Events()
    phase = Phase("stall", lambda ctx: (ctx.progress("here"), hang()))
    starting = coordinator.start(GroupSpec(2), phases=[phase], launcher=local, on_event=events)
    async with anyio.create_task_group() as tasks:
        if how == "anyio":
            tasks.start_soon(starting.__aenter__)
        else:
            task = asyncio.ensure_future(starting)
        await asyncio.to_thread(events.wait_for, "progress", 2)
        assert (starting.status().state, starting.status().phase) == ("starting", "stall")
        while how == "asyncio" and task.cancel():
            await asyncio.sleep(0)
        tasks.cancel_scope.cancel()
    assert starting.status().state == "failed" and not existing(pids_of(starting))


async def test_cancelling_a_cold_start_at_once_leaves_nothing():
    before = set(psutil.Process().children(recursive=True))
    for delay in (0, 0.01, 0.2):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(delay):
                await coordinator.start(GroupSpec(2))
    assert set(psutil.Process().children(recursive=True)) <= before


def test_grace_gives_ranks_a_sigterm_and_then_kills_those_that_ignore_it(local, tmp_path):
    def handle(ctx):
        def say_goodbye(*_):
            (tmp_path / "goodbye").touch()
            os._exit(0)

        signal.signal(signal.SIGTERM, signal.SIG_IGN if ctx.rank else say_goodbye)

    group = coordinator.start_blocking(GroupSpec(2, timeouts=Timeouts(grace=1.5)), launcher=local)
    group.call(handle)
    group.abort("test")
    assert (tmp_path / "goodbye").exists() and not existing(pids_of(group))


def test_a_hang_in_destroy_process_group_is_bounded(local):
    def sabotage(ctx):
        import torch.distributed as dist

        dist.destroy_process_group = hang

    group = coordinator.start_blocking(GroupSpec(2, timeouts=Timeouts(drain=1.5)), launcher=local)
    group.options(ranks=[1]).call(sabotage)
    with pytest.raises(GroupError) as caught:
        group.close()
    assert (caught.value.kind, caught.value.phase, caught.value.ranks) == ("timeout", "close", (1,))
    assert not existing(pids_of(group))


@pytest.mark.long
def test_a_rank_that_cannot_be_reaped_is_listed(local):
    group = coordinator.start_blocking(GroupSpec(1), launcher=local)
    (pid,) = pids_of(group)
    # A traced process's death goes to its tracer first, and its parent can't reap it until then.
    ptrace_seize = 0x4206
    traced = ctypes.CDLL(None).ptrace(ptrace_seize, pid, None, None) == 0
    group.abort("test")
    if not traced:
        pytest.skip("ptrace is not allowed here")
    os.waitpid(pid, 0)
    assert group.status().error.survivors == (pid,) and str(pid) in str(group.status().error)


@pytest.mark.parametrize("groups", [12, pytest.param(40, marks=pytest.mark.long)])
@pytest.mark.long
def test_many_groups_leave_descriptors_threads_and_memory_flat(local, groups):
    def cycle(number):
        with contextlib.suppress(GroupError):
            spec = GroupSpec(2, custom_all_reduce="auto" if number % 10 == 0 else "off")
            with coordinator.start_blocking(spec, launcher=local) as group:
                agent = psutil.Process(pids_of(group)[0]).parent()
                group.submit(world_sum).result()
                group.call(lambda ctx: 1 / (number % 4 == 0))
        return agent

    def measure(agent):
        for thread in set(threading.enumerate()) - threads:
            thread.join(PATIENCE)
        gc.collect()
        kept = sum(
            type(each) in (coordinator.BlockingGroup, CoordinatorLoop) for each in gc.get_objects()
        )
        ours = [psutil.Process(), agent, *agent.children()]
        fds = sum(process.num_fds() for process in ours if process != agent)
        shared = [
            m for p in ours for m in p.memory_maps() if m.path.startswith(("/dev/shm", "/memfd:"))
        ]
        return fds, len(ours), threading.active_count(), kept, len(shared)

    threads = set(threading.enumerate())
    agent = cycle(0)
    before, agent_fds, agent_memory = measure(agent), agent.num_fds(), agent.memory_info().rss
    for number in range(groups):
        assert cycle(number) == agent
    assert all(now <= then for now, then in zip(measure(agent), before, strict=True))
    # One group's read buffers alone are 320 KiB, so keeping those of ten would show.
    assert agent.memory_info().rss < agent_memory + (3 << 20)
    assert agent.num_fds() <= agent_fds + 1  # It may not have seen the last hang-up yet.
