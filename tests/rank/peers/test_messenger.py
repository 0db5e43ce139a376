"""`Messenger` on real sockets, with all ranks in this process so that tests can steer handlers.

test_peers_group.py has the same promises with real processes.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import queue
import socket
import sys
import threading
import time
import types
from unittest import mock

import pytest
import torch

from coordinator import GroupSpec, Peers, Timeouts
from coordinator.model.errors import CallError, PeerLost
from coordinator.protocol.messages import GroupSettings, Identity
from coordinator.protocol.termination import behind
from coordinator.rank.peers import handlers, limits
from coordinator.rank.peers.messages import LocalEnd
from coordinator.rank.peers.messenger import Messenger
from tests.support import wait_until

LIMIT = 30


until = functools.partial(wait_until, limit=LIMIT, pause=0.002)


class Mesh:
    """Handlers are registered with `@mesh.handler`, take `ctx` first, and are sent by name."""

    def __init__(self, size=3, heartbeat=10, collective=LIMIT):
        self.handlers, self.failures, self.addresses = {}, queue.Queue(), {}
        self.entered = threading.local()
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, name="side")
        self.thread.start()
        spec = GroupSpec(size, timeouts=Timeouts(collective=collective, heartbeat=heartbeat))
        settings = GroupSettings("g", os.urandom(32), spec)
        self.messengers = [self._messenger(rank, size, settings) for rank in range(size)]
        for rank, messenger in enumerate(self.messengers):
            self.addresses[rank] = self.on_loop(messenger.listen())

    def _messenger(self, rank, size, settings):
        def resolve(target):
            ctx = types.SimpleNamespace(rank=rank, peers=self[rank])
            return functools.partial(self.handlers.get(target, target), ctx)

        local = LocalEnd(
            self.loop,
            Identity(rank, rank, size, 0, "here", "127.0.0.1", "lo", {}, None, ()),
            settings,
            lookup=self.addresses.__getitem__,
            resolve=resolve,
            enter_thread=lambda: setattr(self.entered, "rank", rank),
            fail=self.failures.put,
        )
        return Messenger(local)

    def __getitem__(self, rank):
        return Peers(self.messengers[rank], len(self.messengers))

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(LIMIT)

    def handler(self, function):
        self.handlers[function.__name__] = function
        return function

    def behind(self):
        return behind(
            {rank: messenger.counters() for rank, messenger in enumerate(self.messengers)}
        )

    def drain(self):
        until(lambda: not self.behind() or not self.failures.empty())
        assert self.failures.empty(), self.failures.get()

    def close(self):
        for messenger in self.messengers:
            messenger.close()
        self.on_loop(asyncio.sleep(0.01))
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


def our_threads():
    return {
        thread for thread in threading.enumerate() if thread.name.startswith("coordinator-peer")
    }


@pytest.fixture
def make_mesh():
    before, meshes = our_threads(), []
    yield lambda **options: meshes.append(Mesh(**options)) or meshes[-1]
    for mesh in meshes:
        mesh.close()
    until(lambda: our_threads() <= before)
    assert [mesh.failures.get() for mesh in meshes if not mesh.failures.empty()] == []


@pytest.fixture
def mesh(make_mesh):
    return make_mesh()


@pytest.fixture
def gate(make_mesh):
    """An event that is set, at the latest, before the meshes close."""
    event = threading.Event()
    yield event
    event.set()


def echo(ctx, value):
    return value


async def echo_later(ctx, value):
    await asyncio.sleep(0)
    return value


def test_nothing_runs_and_nobody_is_dialled_before_first_use(make_mesh):
    before = our_threads()
    mesh = make_mesh()
    assert our_threads() <= before
    assert mesh[0].call(1, echo, 7).result(LIMIT) == 7
    assert [len(messenger._server._channels) for messenger in mesh.messengers] == [1, 1, 0]
    assert mesh.messengers[2].counters() == ({}, {}, (), ())


@pytest.mark.parametrize("receiver", [0, 1])
def test_a_tensor_is_sent_as_it_was_at_the_time(mesh, receiver):
    tensor = torch.ones(4 << 20)
    reply = mesh[0].call(receiver, echo, tensor)
    tensor.zero_()
    assert reply.result(LIMIT).sum() == 4 << 20


@pytest.mark.parametrize("receiver", [0, 1])
@pytest.mark.parametrize("size", [4, 1 << 14, 1 << 20])
def test_a_tensor_that_arrives_can_be_changed_and_only_its_clone_enlarged(mesh, receiver, size):
    tensor = mesh[0].call(receiver, echo, torch.ones(size)).result(LIMIT)
    assert tensor.add_(1).clone().resize_(2 * size)[:size].eq(2).all()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(2 * size)


def test_handlers_start_in_the_order_sent_beside_a_thread_that_computes(mesh):
    seen, stop = [], threading.Event()

    @mesh.handler
    def plain(ctx, number):
        seen.append(number)
        if number % 500 == 1:
            time.sleep(0.03)

    @mesh.handler
    async def later(ctx, number):
        seen.append(number)
        await asyncio.sleep(0.001)

    def compute():
        while not stop.is_set():
            pass

    rival = threading.Thread(target=compute)
    rival.start()
    try:
        for number in range(3000):
            mesh[1].send(1, "plain" if number % 100 else "later", number)
        mesh.drain()
    finally:
        stop.set()
        rival.join()
    assert seen == list(range(3000))


def test_a_handler_that_is_slow_to_unpickle_is_not_overtaken(mesh):
    class Slow:
        def __reduce__(self):
            return time.sleep, (0.1,)

    seen = []
    mesh.handlers["note"] = lambda ctx, value: seen.append(value)
    mesh[0].send(1, "note", Slow())
    mesh[0].send(1, "note", "second")
    mesh.drain()
    assert seen == [None, "second"]


@pytest.mark.parametrize("how", ["blocks", "computes", "polls", "blocks the shared loop"])
def test_a_later_handler_starts_while_an_earlier_one_is_under_way(mesh, gate, how):
    def first(ctx):
        while not gate.wait({"computes": 0, "polls": 0.0005}.get(how, LIMIT)):
            pass

    async def first_async(ctx):
        first(ctx)

    mesh.handlers["first"] = first_async if "loop" in how else first
    mesh.handlers["second"] = lambda ctx: gate.set()
    mesh[0].send(1, "first")
    mesh[0].send(1, "second")
    mesh.drain()
    assert gate.is_set()


def test_user_code_runs_on_entered_threads_and_never_on_the_side_loop(mesh, gate):
    places = queue.Queue()

    def note(*_):
        places.put(getattr(mesh.entered, "rank", None))

    mesh.handlers["plain"] = lambda ctx: (note(), gate.wait(LIMIT))

    @mesh.handler
    async def later(ctx):
        note()

    mesh[0].call(1, "plain").add_done_callback(note)
    mesh[0].call(1, "later").result(LIMIT)
    gate.set()
    assert [places.get(timeout=LIMIT) for _ in range(3)] == [1, 1, 0]


def test_a_function_that_cant_be_imported_is_sent_with_its_current_globals(mesh):
    script = {"__name__": "__main__"}
    exec("def read(ctx): return setting", script)
    for script["setting"] in (1, 2):
        assert mesh[0].call(1, script["read"]).result(LIMIT) == script["setting"]


def test_a_reply_works_with_the_standard_tools(mesh):
    async def gather():
        wrapped = asyncio.wrap_future(mesh[0].call(2, echo, 3))
        return await asyncio.gather(
            mesh[0].call(1, echo, 1), mesh[0].call(0, echo_later, 2), wrapped
        )

    assert asyncio.run(gather()) == [1, 2, 3]
    replies = [mesh[0].call(rank, echo, rank) for rank in range(3)]
    assert {done.result() for done in concurrent.futures.as_completed(replies, LIMIT)} == {0, 1, 2}
    failing = mesh[0].call(1, raise_key_error)
    assert not failing.cancel()
    done, _ = concurrent.futures.wait([failing], LIMIT, concurrent.futures.FIRST_EXCEPTION)
    assert isinstance(done.pop().exception(), KeyError)


def test_a_wait_that_times_out_can_be_repeated(mesh, gate):
    mesh.handlers["slow"] = lambda ctx: gate.wait(LIMIT)
    reply = mesh[0].call(1, "slow")
    with pytest.raises(TimeoutError):
        reply.result(0.01)

    async def give_up():
        await asyncio.wait_for(reply, 0.01)

    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    gate.set()
    assert reply.result(float("inf")) is True


def test_a_done_callback_counts_as_unfinished_work(mesh, gate):
    asked, entered = threading.Event(), threading.Event()
    mesh.handlers["answer"] = lambda ctx: asked.wait(LIMIT)
    mesh[0].call(1, "answer").add_done_callback(lambda _: (entered.set(), gate.wait(LIMIT)))
    asked.set()
    assert entered.wait(LIMIT)
    until(lambda: mesh.behind() == [(1, 0, 1, 0)])
    assert mesh.messengers[0].counters().running == ("a done-callback of answer from rank 1",)
    gate.set()
    mesh.drain()


def test_a_hold_counts_until_its_first_release(mesh):
    with mesh[1].hold("timer") as first:
        second = mesh[1].hold()
    first.release()
    assert mesh.behind() == [(1, 1, 2, 1)]
    assert mesh.messengers[1].busy()
    assert "test_messenger.py:" in mesh.messengers[1].counters().running[0]
    second.release()
    assert not mesh.behind()
    assert not mesh.messengers[1].busy()


def test_a_finaliser_may_release_a_hold_in_the_middle_of_a_count(mesh):
    """The collector runs on any thread, wherever something is allocated."""
    messenger, hold = mesh.messengers[1], mesh[1].hold()
    with messenger._lock:
        finaliser = threading.Thread(target=hold.release)
        finaliser.start()
        finaliser.join(LIMIT)
        assert not finaliser.is_alive()
    assert not mesh.behind()


def test_a_rank_is_busy_only_while_something_is_outstanding(mesh, gate):
    mesh.handlers["slow"] = lambda ctx: gate.wait(LIMIT)
    mesh[0].call(1, "slow")
    until(lambda: [messenger.busy() for messenger in mesh.messengers] == [True, True, False])
    gate.set()
    until(lambda: not any(messenger.busy() for messenger in mesh.messengers))


# Errors


def raise_key_error(ctx):
    raise KeyError("lost")


async def raise_later(ctx):
    raise_key_error(ctx)


@pytest.mark.parametrize("target", [raise_key_error, raise_later])
def test_a_call_gets_the_handlers_own_exception(mesh, target):
    with pytest.raises(KeyError, match="lost") as caught:
        mesh[0].call(1, target).result(LIMIT)
    assert caught.traceback[-1].name == "raise_key_error"
    assert caught.value.__notes__ == [f"raised on rank 1, in {target.__name__}"]
    mesh.drain()


@pytest.mark.parametrize("target", [raise_key_error, raise_later])
def test_a_send_whose_handler_raises_fails_the_group_and_is_never_quiet(mesh, target):
    mesh[0].send(1, target)
    assert isinstance(mesh.failures.get(timeout=LIMIT), KeyError)
    assert mesh.behind() == [(0, 1, 1, 0)]


async def await_a_cancelled_task(ctx):
    task = asyncio.ensure_future(asyncio.sleep(LIMIT))
    task.cancel()
    await task


def test_a_cancelled_handler_fails_its_call_without_cancelling_the_caller(mesh):
    async def ask():
        return await mesh[0].call(1, await_a_cancelled_task)

    with pytest.raises(CallError, match="await_a_cancelled_task was cancelled") as caught:
        asyncio.run(asyncio.wait_for(ask(), LIMIT))
    assert isinstance(caught.value.__cause__, asyncio.CancelledError)
    mesh.drain()
    mesh[0].send(1, await_a_cancelled_task)
    assert isinstance(mesh.failures.get(timeout=LIMIT), asyncio.CancelledError)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def raise_frozen(ctx):
    raise FrozenError(7)


async def raise_frozen_later(ctx):
    raise_frozen(ctx)


@pytest.mark.parametrize("target", [raise_frozen, raise_frozen_later])
def test_an_exception_that_takes_no_note_is_still_the_cause(mesh, target):
    mesh[0].send(1, target)
    assert mesh.failures.get(timeout=LIMIT) == FrozenError(7)


@pytest.mark.parametrize("target", [raise_key_error, raise_later])
def test_an_error_that_cant_be_sent_back_fails_the_group(mesh, target):
    with mock.patch.object(handlers, "capture", side_effect=MemoryError):
        mesh[0].call(1, target)
        assert isinstance(mesh.failures.get(timeout=LIMIT), MemoryError)


def test_an_exit_in_a_called_handler_fails_the_group_and_not_the_caller(mesh):
    reply = mesh[0].call(1, lambda ctx: sys.exit(3))
    assert isinstance(mesh.failures.get(timeout=LIMIT), SystemExit)
    assert not reply.done()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("target", "args", "words"),
    [
        (echo, (threading.Lock(),), "arguments of echo can't be pickled"),
        (echo, (Unloadable(),), "arguments of echo can't be unpickled"),
        (lambda ctx: threading.Lock(), (), "result of <lambda> can't be pickled"),
        (lambda ctx: Unloadable(), (), "result of <lambda> can't be unpickled"),
        (echo, (torch.empty(1 << 18),), "arguments of echo would take .* Send it in parts"),
        (lambda ctx: bytes(1 << 20), (), "result of <lambda> would take"),
    ],
)
def test_a_value_that_cant_travel_fails_only_its_call(mesh, monkeypatch, target, args, words):
    monkeypatch.setattr(limits, "MESSAGE", 1 << 20)
    with pytest.raises(CallError, match=words):
        mesh[0].call(1, target, *args).result(LIMIT)
    assert mesh[0].call(1, echo, 1).result(LIMIT) == 1
    mesh.drain()


def test_a_message_past_the_real_limit_is_refused_before_it_is_copied(mesh):
    assert limits.MESSAGE > 1 << 30
    with pytest.raises(CallError, match="2 GiB"):
        mesh[0].send(1, echo, torch.empty(limits.MESSAGE, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("rank", "target", "error"),
    [
        (3, echo, ValueError),
        (-1, echo, ValueError),
        (True, echo, TypeError),
        (1.0, echo, TypeError),
        ("echo", 1, TypeError),
        (1, None, TypeError),
    ],
)
def test_bad_input_is_refused_at_once_and_counts_for_nothing(mesh, rank, target, error):
    with pytest.raises(error, match="must be"):
        mesh[0].send(rank, target)
    assert not mesh.behind()


def test_an_async_handler_that_would_block_the_shared_loop_is_told_to_await(mesh):
    @mesh.handler
    async def blocks(ctx):
        return ctx.peers.call(ctx.rank, echo_later, 1).result()

    with pytest.raises(CallError, match="must await"):
        mesh[0].call(1, "blocks").result(LIMIT)
    mesh.drain()


def test_closing_fails_every_pending_future_and_refuses_more(mesh, gate):
    mesh.handlers["slow"] = lambda ctx: gate.wait(LIMIT)
    replies, told = [mesh[0].call(rank, "slow") for rank in range(3)], queue.Queue()
    replies[1].add_done_callback(lambda reply: told.put(reply.exception()))
    mesh.messengers[0].close()
    assert all(isinstance(reply.exception(0), PeerLost) for reply in replies)
    assert isinstance(told.get(timeout=LIMIT), PeerLost)
    for action in (mesh[0].hold, lambda: mesh[0].send(1, echo, 1)):
        with pytest.raises(PeerLost, match="has left its group"):
            action()


# Nesting


def nest(ctx, depth, bottom=None):
    if not depth:
        return bottom(ctx) if bottom else 0
    return 1 + ctx.peers.call((ctx.rank + 1) % 3, nest, depth - 1, bottom).result()


async def nest_async(ctx, depth):
    return depth and 1 + await ctx.peers.call((ctx.rank + 1) % 3, nest_async, depth - 1)


def nest_unseen(ctx, depth):
    """Waits in a way that the pool is not told of."""
    if not depth:
        return 0
    reply = ctx.peers.call(ctx.rank, nest_unseen, depth - 1)
    concurrent.futures.wait([reply])
    return 1 + reply.result()


@pytest.mark.parametrize(
    ("target", "depth"), [(nest, 1200), (nest_async, 1200), (nest_unseen, 2 * limits.RUNNING)]
)
def test_calls_nest_deeper_than_the_cap_on_running_handlers(mesh, target, depth):
    assert mesh[0].call(1, target, depth).result(LIMIT) == depth


def test_an_exception_keeps_its_type_and_origin_through_deep_nesting(mesh):
    with pytest.raises(KeyError) as caught:
        mesh[0].call(0, nest, 400, raise_key_error).result(LIMIT)
    assert caught.value.__notes__ == ["raised on rank 1, in nest"]


@pytest.fixture
def low_limits(monkeypatch):
    for name, value in {"RUNNING": 2, "BLOCKED": 16, "OPEN": 64}.items():
        monkeypatch.setattr(limits, name, value)


@pytest.mark.parametrize("target", [nest, nest_async])
def test_endless_recursion_ends_in_a_clear_error(mesh, low_limits, target):
    with pytest.raises(CallError, match="nested too deeply"):
        mesh[0].call(1, target, -1).result(LIMIT)
    mesh.drain()


def test_endless_recursion_that_the_pool_cant_see_fails_the_group(mesh, low_limits):
    mesh[0].call(1, nest_unseen, -1)
    assert "nested too deeply" in str(mesh.failures.get(timeout=LIMIT))


def test_an_unawaited_chain_of_calls_is_not_nesting(mesh, low_limits):
    ends = queue.Queue()

    @mesh.handler
    def hop(ctx, left):
        if left:
            ctx.peers.call((ctx.rank + 1) % 3, "hop", left - 1)
        else:
            ends.put(nest(ctx, 6))

    mesh[0].call(1, "hop", 300)
    assert ends.get(timeout=LIMIT) == 6


@pytest.mark.parametrize("target", [nest, nest_async])
def test_a_flood_of_handlers_that_call_back_needs_few_threads(mesh, low_limits, target):
    replies = [mesh[0].call(1, target, 1) for _ in range(200)]
    mesh.handlers["ask_self"] = lambda ctx: ctx.peers.call(ctx.rank, echo, 1).result()
    replies += [mesh[0].call(1, "ask_self") for _ in range(200)]
    assert sum(reply.result(LIMIT) for reply in replies) == 400


def test_no_more_handlers_run_at_once_than_the_cap(mesh, low_limits, gate):
    started = queue.Queue()
    mesh.handlers["slow"] = lambda ctx: (started.put(None), gate.wait(LIMIT))
    for _ in range(5):
        mesh[0].send(1, "slow")
    until(lambda: started.qsize() == 2 and not mesh.messengers[1]._pool._watching)
    assert mesh.messengers[1].counters().running == ("slow from rank 0 (2 times)",)
    gate.set()
    mesh.drain()
    assert started.qsize() == 5


# Back-pressure


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(limits, "RUNNING", 1)
    monkeypatch.setattr(limits, "WINDOW", 20 * limits.OVERHEAD)


@pytest.mark.parametrize("receiver", [0, 1])
def test_a_sender_waits_for_a_slow_receiver_and_then_goes_on(
    make_mesh, small_window, gate, receiver
):
    mesh, sent = make_mesh(collective=0.2), 0
    mesh.handlers["slow"] = lambda ctx: gate.wait(LIMIT)
    with pytest.raises(CallError, match=f"rank {receiver} has started none of the messages"):
        while sent < 100:
            mesh[0].send(receiver, "slow")
            sent += 1
    assert sent <= 21
    patient = GroupSpec(3, timeouts=Timeouts(collective=LIMIT))
    mesh.messengers[0]._settings = mesh.messengers[0]._settings._replace(spec=patient)
    gate.set()
    for _ in range(100):
        mesh[0].send(receiver, "slow")
    mesh.drain()


def test_a_cycle_of_full_queues_does_not_deadlock(mesh, small_window):
    leaves = []

    @mesh.handler
    def spread(ctx, level):
        if not level:
            leaves.append(ctx.rank)
        for _ in range(40 if level else 0):
            ctx.peers.send((ctx.rank + 1) % 3, "spread", level - 1)

    for rank in range(3):
        mesh[rank].send(rank, "spread", 2)
    mesh.drain()
    assert len(leaves) == 3 * 40 * 40


def test_a_handler_that_overdraws_gets_a_clear_error(mesh, small_window, monkeypatch):
    monkeypatch.setattr(limits, "HARD_LIMIT", 100 * limits.OVERHEAD)

    @mesh.handler
    def flood(ctx):
        for _ in range(1000):
            ctx.peers.send(ctx.rank, echo, None)

    with pytest.raises(CallError, match="waiting to start on rank 1"):
        mesh[0].call(1, "flood").result(LIMIT)
    mesh.drain()


# Connections


class Relay:
    """Stands before a rank's port, and cuts each connection after `budget` bytes toward it."""

    def __init__(self, mesh, rank, budget):
        self.mesh, self.budget, self.cuts, self.tasks = mesh, budget, 0, set()
        self.behind = mesh.addresses[rank]
        self.server = mesh.on_loop(asyncio.start_server(self._serve, "127.0.0.1", 0))
        mesh.addresses[rank] = self.server.sockets[0].getsockname()

    async def _serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            answers, onward = await asyncio.open_connection(*self.behind)
            back = asyncio.create_task(self._pump(answers, writer, 1 << 60))
            try:
                self.cuts += await self._pump(reader, onward, self.budget)
            finally:
                back.cancel()
                onward.close()

    async def _pump(self, reader, writer, left):
        with contextlib.suppress(ConnectionError):
            while left and (data := await reader.read(left)):
                writer.write(data)
                left -= len(data)
        return not left

    async def close(self):
        self.server.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks)


@pytest.mark.parametrize("peer", ["reads", "pauses", "drops", "is the sender"])
def test_a_large_tensor_may_be_changed_as_soon_as_it_is_sent(mesh, gate, peer):
    relay, seen = Relay(mesh, 1, 20_000_000) if peer == "drops" else None, []
    receiver, tensor = int(peer != "is the sender"), torch.zeros(3 * limits.UNCOPIED // 4)

    @mesh.handler
    def note(ctx, tensor):
        seen.append(tensor.unique().tolist())

    try:
        mesh[0].call(receiver, echo, None).result(LIMIT)
        if peer == "pauses":
            mesh.loop.call_soon_threadsafe(gate.wait)
        for _ in range(3):
            mesh[0].send(receiver, "note", tensor)
            tensor += 1
        gate.set()
        mesh.drain()
    finally:
        if relay:
            for messenger in mesh.messengers:
                messenger.close()
            mesh.on_loop(relay.close())
    assert sorted(seen) == [[0], [1], [2]]
    assert not relay or relay.cuts


@pytest.mark.parametrize(("budget", "elements", "count"), [(4001, 0, 300), (700_001, 50_000, 12)])
def test_messages_and_replies_cut_in_midframe_are_handled_once(mesh, budget, elements, count):
    relays, seen = [Relay(mesh, rank, budget) for rank in (0, 1)], []

    @mesh.handler
    def note(ctx, number, tensor):
        seen.append(number)
        return number, tensor

    def payload(number):
        return torch.full((elements,), number, dtype=torch.float32) if elements else None

    try:
        replies = [mesh[0].call(1, "note", number, payload(number)) for number in range(count)]
        for number, reply in enumerate(replies):
            torch.testing.assert_close(reply.result(LIMIT), (number, payload(number)))
        mesh.drain()
    finally:
        for messenger in mesh.messengers:
            messenger.close()
        for relay in relays:
            mesh.on_loop(relay.close())
    assert seen == list(range(count))
    assert all(relay.cuts >= 2 for relay in relays)


def test_a_peer_that_stays_unreachable_is_reported_with_its_address(make_mesh):
    mesh = make_mesh(heartbeat=0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mesh.addresses[1] = _, port = deaf.getsockname()
        mesh[0].send(1, echo, 1)
        error = mesh.failures.get(timeout=LIMIT)
    assert (error.kind, error.ranks) == ("unreachable", (0, 1))
    assert f"rank 0 could not reach rank 1 at 127.0.0.1 port {port}" in str(error)


def test_a_peer_that_is_slow_to_answer_is_not_unreachable(make_mesh):
    mesh = make_mesh(heartbeat=0.05)
    gate = mesh.messengers[1]._server._gate
    mesh.loop.call_soon_threadsafe(mesh.loop.remove_reader, gate._listener)
    mesh.loop.call_soon_threadsafe(mesh.loop.call_later, 1.2, gate._listen)
    assert mesh[0].call(1, echo, 1).result(LIMIT) == 1
