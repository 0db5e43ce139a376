"""The caller as a rank."""

import asyncio
import os
import signal
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import GroupError, GroupSpec, Phase, Timeouts
from coordinator.model.spec import BUILT_IN_PHASES
from coordinator.testing.faults import Fault
from coordinator.testing.injection import start_blocking
from tests.launchers.ray.support import failure, is_gone, total
from tests.support import run_caller, wait_until

SPEC = GroupSpec(2, driver_rank=0)


def footprint():
    rng = torch.get_rng_state().numpy().tobytes()
    state = os.environ | {"PYTEST_CURRENT_TEST": ""}, os.getcwd(), list(sys.path), sys.excepthook
    return *state, torch.get_default_dtype(), rng, dist.is_initialized()


def hosting_threads():
    return [
        t for t in threading.enumerate() if t.name in ("coordinator-rank", "coordinator-cleanup")
    ]


def assert_can_start_again(launcher):
    with coordinator.start_blocking(SPEC, launcher=launcher) as group:
        assert group.call(total) == [3, 3]


@pytest.fixture(autouse=True)
def process_is_put_back(request):
    if "either" in request.fixturenames:
        request.getfixturevalue("either")  # Connecting to Ray changes the process too.
    before = footprint()
    yield
    wait_until(lambda: not hosting_threads(), 10)
    assert footprint() == before


@pytest.fixture(params=["local", "ray"])
def launcher_kind(request):
    return request.param


@pytest.fixture
def either(launcher):
    return launcher(2)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_caller_uses_its_ranks_collectives_inline(either, rank):
    spec = GroupSpec(2, driver_rank=rank, dtype="float64", seed=3, env={"FLAVOUR": "mint"})
    with coordinator.start_blocking(spec, launcher=either) as group:
        assert group.status().ranks[rank].pid == os.getpid()
        theirs = group.options(ranks=[1 - rank]).submit(total)
        assert total(group.ctx) == 3
        assert theirs.result(30) == [3]


@pytest.mark.parametrize(
    ("phase", "kind"),
    [
        pytest.param(phase, kind, marks=pytest.mark.long if (row + column) % 2 else ())
        for row, phase in enumerate(BUILT_IN_PHASES)
        for column, kind in enumerate(("raise", "kill"))
    ],
)
def test_after_a_peer_fails_in_any_phase_the_caller_can_start_again(local, phase, kind):
    with pytest.raises(GroupError) as caught:
        start_blocking(SPEC, launcher=local, faults=[Fault(kind, rank=1, phase=phase)])
    assert (caught.value.phase, caught.value.ranks) == (phase, (1,))
    assert not dist.is_initialized()
    assert_can_start_again(local)


def test_an_exception_in_the_callers_own_rank_is_reported_like_any_other(either):
    def fail_here(ctx):
        return total(ctx) if ctx.rank else 1 / 0

    error = failure(SPEC, launcher=either, phases=[Phase("odd", fail_here)])
    assert (error.kind, error.ranks) == ("exception", (0,))
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert_can_start_again(either)


@pytest.mark.parametrize("fast_path", ["auto", "off"])
def test_a_caller_blocked_inline_is_freed_when_its_peer_raises(either, fast_path):
    spec = GroupSpec(2, driver_rank=0, custom_all_reduce=fast_path)
    group = coordinator.start_blocking(spec, launcher=either)
    peer, ctx = group.status().ranks[1].pid, group.ctx
    theirs = group.options(ranks=[1]).submit(lambda ctx: 1 / 0)
    with pytest.raises((RuntimeError, AttributeError)):  # The latter if the group is gone already.
        total(ctx)
    assert isinstance(theirs.exception(30).__cause__, ZeroDivisionError)
    assert is_gone(peer)


@pytest.mark.parametrize("fast_path", ["auto", "off"])
def test_a_block_that_lost_its_peer_inline_is_left_with_the_peers_death(local, fast_path):
    def die_once_waited_for(ctx):
        ctx.store.wait(["entering"])
        os.kill(os.getpid(), signal.SIGKILL)

    spec = GroupSpec(2, driver_rank=0, custom_all_reduce=fast_path)
    with (
        pytest.raises(GroupError) as caught,
        coordinator.start_blocking(spec, launcher=local) as group,
    ):
        group.options(ranks=[1]).submit(die_once_waited_for)
        world = group.ctx.world
        group.ctx.store.set("entering", "")
        world.all_reduce(torch.ones(1))
    assert (caught.value.kind, caught.value.ranks) == ("exit", (1,))


def test_a_close_ends_the_streams_and_tasks_that_the_callers_rank_left_open(local):
    async def numbers(ctx):
        async def idle():
            try:
                await asyncio.Event().wait()
            finally:
                ctx.state["ended"].append("task")

        ctx.state.update(ended=[], task=asyncio.create_task(idle()))
        try:
            await asyncio.sleep(0)
            yield 1
            yield 2
        finally:
            ctx.state["ended"].append("stream")

    with coordinator.start_blocking(SPEC, launcher=local) as group:
        state, stream = group.ctx.state, group.stream(numbers)
        assert next(stream) == [1, 1]
    wait_until(lambda: state["ended"] == ["stream", "task"], 10)


def test_an_abort_interrupts_a_rank_that_spins_in_the_callers_process(local):
    def spin(ctx):
        ctx.state["spinning"] = True
        while True:
            pass

    group = coordinator.start_blocking(SPEC, launcher=local)
    group.submit(spin)
    wait_until(lambda: group.ctx.state.get("spinning"))
    group.abort("enough")
    wait_until(lambda: not hosting_threads(), 10)


def test_a_rank_stuck_in_native_code_is_abandoned_and_harms_no_later_group(local):
    def block(ctx):
        ctx.state["gate"] = gate = threading.Lock()
        gate.acquire()
        gate.acquire()
        os.environ["WENT_ON"] = "1"

    first = coordinator.start_blocking(SPEC, launcher=local)
    first.options(ranks=[0]).submit(block)
    gate = wait_until(lambda: first.ctx.state.get("gate"))
    wait_until(gate.locked)
    (stuck,) = (thread for thread in hosting_threads() if thread.name == "coordinator-rank")
    first.abort("enough")
    with coordinator.start_blocking(SPEC, launcher=local) as second:
        gate.release()
        stuck.join(10)
        assert not stuck.is_alive()
        assert second.call(total) == [3, 3]
        assert second.call(lambda ctx: dist.get_world_size()) == [2, 2]


def test_an_abort_cuts_none_of_the_callers_own_connections(local):
    class Client:
        def __init__(self, ctx):
            if ctx.rank == 0:
                ctx.state["connection"] = socket.create_connection(address, timeout=30)

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        group = coordinator.start_blocking(SPEC, worker=Client, launcher=local)
        with group.ctx.state["connection"] as ours, server.accept()[0] as theirs:
            group.abort("enough")
            theirs.sendall(b"still here")
            assert ours.recv(100) == b"still here"


def test_a_process_hosts_one_rank_at_a_time(local):
    with coordinator.start_blocking(SPEC, launcher=local) as group:
        error = failure(GroupSpec(1, driver_rank=0, process_group="private"), launcher=local)
        assert "one rank at a time" in str(error)
        assert group.call(total) == [3, 3]


def test_the_callers_default_group_is_an_error_unless_ours_is_private(local):
    hook = sys.excepthook
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        error = failure(SPEC, launcher=local)
        assert "private" in str(error)
        assert "1" in error.summary and "2" in error.summary
        spec = GroupSpec(2, driver_rank=0, process_group="private")
        with coordinator.start_blocking(spec, launcher=local) as group:
            assert group.call(total) == [3, 3]
            assert dist.get_world_size() == 1
        dist.barrier()
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def test_hosting_many_groups_leaks_no_descriptors(local):
    def cycle():
        assert_can_start_again(local)
        failure(
            SPEC, launcher=local, phases=[Phase("odd", lambda ctx: 1 / (1 - ctx.rank) + total(ctx))]
        )
        wait_until(lambda: not hosting_threads(), 10)

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    cycle()
    before = descriptors()
    for _ in range(3):
        cycle()
    wait_until(lambda: descriptors() <= before, 5)


def test_a_default_group_that_was_interrupted_as_it_was_made_is_removed(local, monkeypatch):
    def interrupted(*args, **kwargs):
        real(*args, **kwargs)
        raise KeyboardInterrupt

    real = dist.init_process_group
    with monkeypatch.context() as patch:
        patch.setattr(dist, "init_process_group", interrupted)
        assert failure(SPEC, launcher=local).phase == "process_group"
    assert_can_start_again(local)


def test_a_caller_whose_peer_freezes_in_the_rendezvous_is_freed(local):
    spec = GroupSpec(2, driver_rank=0, timeouts=Timeouts(phases={"process_group": 1}))
    with pytest.raises(GroupError) as caught:
        start_blocking(spec, launcher=local, faults=[Fault("stop", rank=1, phase="process_group")])
    assert (caught.value.kind, caught.value.ranks) == ("timeout", (1,))
    assert_can_start_again(local)


def test_a_caller_is_freed_when_its_peer_dies_just_before_it_would_dial(local):
    def sabotage(ctx):
        class Fatal(dist.Store):
            """gloo publishes its own address, reads its peer's, and then one of the two dials."""

            def set(self, key, value):
                self.real.set(key, value)

            def wait(self, keys, *_):
                self.real.wait(keys)
                os.kill(os.getpid(), signal.SIGKILL)

        def init(backend, store, **options):
            fatal = Fatal()
            fatal.real = store
            real(backend, store=fatal, **options)

        if ctx.rank == 1:
            real, dist.init_process_group = dist.init_process_group, init

    for _ in range(8):  # The ports decide who dials.
        phases = [Phase("sabotage", sabotage, before="process_group")]
        error = failure(SPEC, launcher=local, phases=phases)
        assert (error.kind, error.phase, error.ranks) == ("exit", "process_group", (1,))
        wait_until(lambda: not hosting_threads(), 10)
    assert_can_start_again(local)


def test_a_default_group_that_the_worker_made_ends_with_the_group(local):
    def build(ctx):
        dist.init_process_group("gloo")

    spec = GroupSpec(2, driver_rank=0, process_group="none")
    for _ in range(2):
        with coordinator.start_blocking(spec, worker=build, launcher=local) as group:
            assert group.call(lambda ctx: dist.barrier() or dist.get_world_size()) == [2, 2]
        assert not dist.is_initialized()


def test_a_private_group_leaves_the_interface_of_the_callers_other_groups_alone(local):
    before = dict(os.environ)
    spec = GroupSpec(2, driver_rank=0, process_group="private")
    with coordinator.start_blocking(spec, launcher=local) as group:
        assert group.call(total) == [3, 3]
        assert dict(os.environ) == before


@pytest.mark.long
def test_a_send_that_gloo_never_gives_up_does_not_keep_the_caller_from_a_new_group():
    source = """
        import os, signal, torch, torch.distributed as dist

        def broadcast(ctx):
            dist.broadcast(torch.empty(1 << 24), 0, async_op=True)

        spec = coordinator.GroupSpec(2, driver_rank=0)
        with coordinator.Local() as local:
            group = coordinator.start_blocking(spec, launcher=local)
            group.options(ranks=[1]).call(broadcast)
            time.sleep(0.2)  # Only gloo knows when the receiver has said that it is ready.
            os.kill(pids_of(group)[1], signal.SIGSTOP)
            group.options(ranks=[0]).call(broadcast)
            time.sleep(0.2)
            group.abort("enough")
            with coordinator.start_blocking(spec, launcher=local) as group:
                print(group.call(world_sum))
    """
    assert run_caller(source)[0] == "[2, 2]\n"
