"""Unusual but legitimate things that programs do to a group."""

import asyncio
import contextvars
import functools
import socket
import sys
import threading
import time

import pytest

import coordinator
from coordinator import CallError, GroupError, GroupSpec, PeerLost, SpecError, Timeouts
from coordinator.host.uplink import Uplink
from coordinator.launchers.local import _LocalLease
from coordinator.protocol.messages import Done
from coordinator.wire.channel import Channel
from coordinator.wire.frames import Reader
from coordinator.wire.large_payloads import LargePayload
from tests.support import (
    PATIENCE,
    Events,
    caller,
    existing,
    hang,
    pids_of,
    rank_of,
    run_caller,
    wait_until_dead,
)


@pytest.fixture(scope="module")
def group(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as started:
        yield started


async def test_a_cancelled_drain_takes_its_deadline_with_it(local):
    spec = GroupSpec(2, timeouts=Timeouts(drain=0.3))
    group = await coordinator.start(spec, launcher=local)
    try:
        await group.call(lambda ctx: ctx.state.update(hold=ctx.peers.hold()))
        draining = asyncio.create_task(group.drain())
        await asyncio.sleep(0)
        draining.cancel()
        await group.call(lambda ctx: time.sleep(0.6))
        assert (group.status().state, group.status().phase) == ("ready", "idle")
    finally:
        await group.abort()


def test_a_host_is_not_silent_while_a_large_result_crosses_a_slow_link(local, monkeypatch):
    read, began, taken = Reader.read, [], [0]

    def slowly(reader, recv_into):
        def receive(target):
            if taken[0] > (time.monotonic() - began[0]) * 1e6:
                time.sleep(0.005)
                raise BlockingIOError
            count = recv_into(target[:32768])
            taken[0] += count
            return count

        return read(reader, receive)

    spec = GroupSpec(1, timeouts=Timeouts(heartbeat=1))
    with coordinator.start_blocking(spec, launcher=local) as group:
        began.append(time.monotonic())
        monkeypatch.setattr(Reader, "read", slowly)
        assert group.call(lambda ctx: bytes(1_500_000)) == [bytes(1_500_000)]


async def test_only_output_counts_towards_pausing_output():
    ours, theirs = socket.socketpair()
    with theirs:
        uplink = Uplink(Channel(ours, lambda _: None, lambda: None))
        uplink.done(tuple(Done(0, 0, LargePayload(bytes(16 << 20)))))
        congested = []
        for _ in range(1000):
            congested.append(uplink.is_congested())
            uplink.output(1, "stdout", b"x" * 8000)
        uplink.channel.close()
    assert 500 < congested.index(True) < 600


def test_a_task_group_hides_neither_a_victim_nor_a_cause(local):
    async def step(ctx):
        async def child():
            if ctx.rank == 0:
                ctx.store.set("lost", "")
                raise PeerLost("rank 1 is gone")
            ctx.store.wait(["lost"])
            raise ValueError("bad shard")

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(child())

    with (
        coordinator.start_blocking(GroupSpec(2), launcher=local) as group,
        pytest.raises(GroupError) as caught,
    ):
        group.call(step)
    error = caught.value
    assert error.ranks == (1,)
    assert "ValueError: bad shard" in error.summary
    assert error.__cause__.exceptions[0].__traceback__ is not None


def test_a_tensor_that_was_sent_can_still_be_resized(group):
    def give(ctx):
        import torch

        ctx.state["buffer"] = torch.ones(4)
        ctx.peers.call(ctx.rank, lambda ctx, tensor: None, ctx.state["buffer"]).result()
        return ctx.state["buffer"].resize_(100).numel()

    assert group.options(recover=RuntimeError).call(give) == [100, 100]


def test_an_async_stream_keeps_its_context_variables_between_items(group):
    async def traced(ctx):
        request_id = contextvars.ContextVar("request_id", default=None)
        token = request_id.set("a")
        yield request_id.get()
        yield request_id.get()
        request_id.reset(token)

    first = group.options(reply_from=0, recover=ValueError)
    assert list(first.stream(traced)) == ["a", "a"]


def test_a_callback_that_exits_does_not_strand_later_futures(group):
    first = group.submit(lambda ctx: time.sleep(0.2))
    first.add_done_callback(lambda _: sys.exit(1))
    assert group.submit(lambda ctx: ctx.rank).result(PATIENCE) == [0, 1]


def test_a_launchers_error_after_a_failed_start_leaves_no_thread(local, monkeypatch):
    events = []

    async def watch(lease):
        while not any(event.kind == "failed" for event in events):
            await asyncio.sleep(0.001)
        raise CallError("the cluster noticed too")

    def stubborn(ctx):
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise ValueError("first")

    monkeypatch.setattr(_LocalLease, "watch", watch)
    before = set(threading.enumerate())
    spec = GroupSpec(1, timeouts=Timeouts(grace=0.3))
    with pytest.raises(GroupError, match="first"):
        coordinator.start_blocking(spec, worker=stubborn, launcher=local, on_event=events.append)
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive(), thread.name


def test_a_preloaded_default_socket_timeout_does_not_end_an_idle_rank(tmp_path, monkeypatch):
    (tmp_path / "impatient.py").write_text("import socket; socket.setdefaulttimeout(0.2)")
    monkeypatch.syspath_prepend(tmp_path)
    launcher = coordinator.Local(preload=["impatient"])
    with coordinator.start_blocking(GroupSpec(1), launcher=launcher) as group:
        time.sleep(0.4)
        assert group.call(lambda ctx: ctx.rank) == [0]


def test_a_fork_of_the_caller_neither_uses_nor_waits_for_its_parents_agent():
    out, _ = run_caller("""
        import socket
        from coordinator.launchers.agents import AgentProcess

        agent = AgentProcess()
        if not os.fork():
            socket.socket.recv = lambda *_: print("waited") or b""
            print(agent.alive, agent.stop())
            os._exit(0)
        os.wait()
        print(agent.alive, agent.stop())
    """)
    assert out.splitlines() == ["False ()", "True ()"]


def test_a_caller_that_execs_leaves_no_keeper():
    with caller("""
        from coordinator.launchers.agents import AgentProcess

        agent = AgentProcess()
        print(agent.pid)
        os.execvp("cat", ["cat"])
    """) as process:
        wait_until_dead([int(process.stdout.readline())])
        assert process.poll() is None


@pytest.mark.parametrize("way", ["returned", "raised"])
def test_a_class_that_comes_back_from_a_rank_is_not_overwritten(group, way):
    seen = []

    class Result(Exception):
        def record(self):
            seen.append(way)

    def work(ctx):
        if way == "raised":
            raise Result
        return Result()

    try:
        result = group.options(recover=Result).call(work)[0]
    except CallError as error:
        result = error.errors[0]
    assert type(result) is Result
    Result().record()
    assert seen == [way]


def test_the_blocking_front_has_every_way_to_call(group):
    def count(ctx):
        try:
            yield from range(3)
        finally:
            ctx.state["closed"] = True

    assert group.call_each(lambda ctx, n: ctx.rank + n, {0: (10,), 1: (20,)}) == [10, 21]
    assert group.call(functools.partial(lambda ctx, by: ctx.rank * by, by=3)) == [0, 3]
    with group.stream(count) as numbers:
        assert next(numbers) == [0, 0]
    assert group.call(lambda ctx: ctx.state.pop("closed")) == [True, True]
    assert "ranks 0-1" in repr(group.inspect())


class Homesick:
    def __reduce__(self):
        return sys.exit, ("not here",)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda group: group.call(7), CallError, "a method's name or a function, not 7"),
        (lambda group: group.call("step"), CallError, "has no worker"),
        (lambda group: group.call(lambda ctx: Homesick()), CallError, "can't be unpickled"),
        (lambda group: group.call_each(rank_of, [(), 5]), SpecError, "5"),
        (lambda group: group.call_each(rank_of, [()]), SpecError, "one entry for each"),
        (lambda group: group.options(ranks=[1, 1]), SpecError, "each once"),
        (lambda group: group.options(ranks=[1], reply_from=0), SpecError, "not among"),
        (lambda group: group.options(recover=("KeyError",)), SpecError, "exception classes"),
        (lambda group: group.ctx, SpecError, "driver_rank"),
    ],
)
def test_a_mistake_in_a_call_is_named_and_the_group_lives(group, mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(group)
    assert group.call(rank_of) == [0, 1]


async def test_cancelling_a_close_aborts_and_reaps(local):
    class Stubborn:
        def __init__(self, ctx):
            self.ctx = ctx

        def close(self):
            self.ctx.progress("closing")
            hang()

    events = Events()
    group = await coordinator.start(GroupSpec(2), worker=Stubborn, launcher=local, on_event=events)
    async with group:
        closing = asyncio.create_task(group.close())
        await asyncio.to_thread(events.wait_for, "progress", 2)
        closing.cancel()
        await asyncio.wait([closing])
        assert closing.cancelled() and not existing(pids_of(group))
    assert group.status().error.kind == "aborted"
