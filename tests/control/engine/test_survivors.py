"""Nothing stays behind when several of our processes die at once, or the user insists."""

import os
import signal
import time
from multiprocessing import shared_memory

import psutil
import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Timeouts
from coordinator.system.limits import notes_for
from tests.support import Events, caller, family, pids_of, wait_until_dead


def test_the_store_and_a_rank_that_holds_its_gil_die_with_keeper_and_agent():
    def hold_the_gil(ctx):
        import ctypes

        ctx.progress("holding")
        ctypes.PyDLL(None).sleep(600)

    group = coordinator.start_blocking(GroupSpec(1), on_event=(events := Events()))
    processes, result = family(*pids_of(group)), group.submit(hold_the_gil)
    events.wait_for("progress")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for name in ("coord-agent", "coord-keeper"):
            os.kill(processes[name], number)
    assert isinstance(result.exception(), GroupError)
    assert "coord-store" in processes
    wait_until_dead(processes.values())


DEAF = """
    import asyncio, signal, sys

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def deaf(ctx):
        signal.signal(signal.SIGTERM, lambda *_: print("term"))
        print(os.getpid())
        hang()

    spec = coordinator.GroupSpec(1, timeouts=coordinator.Timeouts(grace=600))

    def starting():
        coordinator.start_blocking(spec, worker=deaf)

    def calling():
        with coordinator.start_blocking(spec) as group:
            group.call(deaf)

    async def main():
        async with coordinator.start(spec) as group:
            await group.call(deaf)

    try:
        {}
    except KeyboardInterrupt:
        print("interrupted", psutil.Process().children(True))
"""


@pytest.mark.parametrize(
    "call", [pytest.param("starting()", marks=pytest.mark.long), "calling()", "asyncio.run(main())"]
)
def test_a_second_ctrl_c_cuts_the_grace_short(call):
    with caller(DEAF.format(call)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "[rank 0] term\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted []\n"


def make_a_segment(ctx):
    segment = ctx.state["segment"] = shared_memory.SharedMemory(create=True, size=4096)
    return f"/dev/shm/{segment.name}"


def share_a_tensor(ctx):
    import torch

    storage = ctx.state["storage"] = torch.ones(8).untyped_storage()
    return "/dev/shm" + storage._share_filename_cpu_()[1].decode()


@pytest.mark.parametrize("make", [make_a_segment, share_a_tensor])
def test_a_crash_leaves_no_segment_in_dev_shm(start_group, make):
    group = start_group.blocking(GroupSpec(2))
    paths = group.call(make)
    assert all(map(os.path.exists, paths))
    with pytest.raises(GroupError):
        group.call(lambda ctx: os.kill(os.getpid(), 9) if ctx.rank else time.sleep(600))
    assert not any(map(os.path.exists, paths))


def test_an_allocation_that_dev_shm_refused_gets_its_size_though_it_is_empty():
    refusal = "unable to allocate shared memory(shm) for file </torch_1_2>: No space left on device"
    assert "--shm-size" in notes_for(refusal)[0]
    assert notes_for("No space left on device: '/data/checkpoint'") == ()


@pytest.mark.parametrize(
    "timeouts", [Timeouts(heartbeat=2), Timeouts(phases={"launch": 2})], ids=["heartbeat", "phase"]
)
@pytest.mark.long
def test_a_stopped_template_is_named_and_replaced(timeouts):
    with coordinator.Local() as local:
        with coordinator.start_blocking(GroupSpec(1), launcher=local) as group:
            template = psutil.Process(family(*pids_of(group))["coord-template"])
            template.suspend()
        with pytest.raises(
            GroupError, match=rf"the template process \(pid {template.pid}\).*stopped"
        ):
            coordinator.start_blocking(GroupSpec(1, timeouts=timeouts), launcher=local)
        assert not template.is_running()
