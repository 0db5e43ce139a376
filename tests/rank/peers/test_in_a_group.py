"""Messages, the drain and the close, with real processes."""

import asyncio
import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import coordinator
from coordinator import CallError, GroupError, GroupSpec, Timeouts
from coordinator.wire import frames

RANKS = 3


def branches(seed, node):
    """The receivers of a node's children in a random tree."""
    rng = random.Random(f"{seed}/{node}")
    count = 3 if len(node) < 3 else rng.choice([0, 0, 1, 2, 3]) if len(node) < 14 else 0
    return [(f"{node}{index}", rng.randrange(RANKS), rng.random()) for index in range(count)]


def nodes(seed, node=""):
    yield f"{seed}/{node}"
    for child, _, _ in branches(seed, node):
        yield from nodes(seed, child)


class Relay:
    """Writes down each message it handles. Only `close` saves that, so later ones would be lost."""

    def __init__(self, ctx, folder=None, cut_every=0):
        self.ctx, self.folder, self.cut_every = ctx, folder, cut_every
        self.seen, self.cuts = [], 0

    def close(self):
        if self.folder:
            (self.folder / f"{self.ctx.rank}.json").write_text(json.dumps([self.seen, self.cuts]))

    def note(self, what):
        self.seen.append(what)
        if self.cut_every and len(self.seen) % self.cut_every == 0:
            self.cut()

    def cut(self):
        """Breaks this rank's connections: those it accepted, and the next time those it dialled."""
        messenger = self.ctx.peers._messenger
        ends = messenger._connections.values() if self.cuts % 2 else messenger._server._channels
        for sock in [end._sock for end in list(ends)]:
            with contextlib.suppress(OSError, AttributeError):
                sock.shutdown(socket.SHUT_RDWR)
        self.cuts += 1

    def hop(self, number, last):
        if number < last:
            self.ctx.peers.send((self.ctx.rank + 1) % RANKS, "hop", number + 1, last)
        self.note(number)

    def grow(self, seed, node):
        self.note(f"{seed}/{node}")
        for child, rank, chance in branches(seed, node):
            if chance < 0.4:
                self.ctx.peers.send(rank, "grow", seed, child)
            elif chance < 0.55:
                self.ctx.peers.send(rank, "grow_later", seed, child)
            elif chance < 0.7:
                self.ctx.peers.call(rank, "grow", seed, child)
            elif chance < 0.8:
                self.ctx.peers.send(rank, "grow_and_wait", seed, child)
            elif chance < 0.9:
                send = functools.partial(self.ctx.peers.send, rank, "grow", seed, child)
                self.ctx.peers.call(rank, "nest", 0).add_done_callback(lambda _, send=send: send())
            else:
                self.after(0.002, rank, "grow", seed, child)

    async def grow_later(self, seed, node):
        await self.ctx.peers.call((self.ctx.rank + 1) % RANKS, "grow", seed, node)

    def grow_and_wait(self, seed, node):
        self.ctx.peers.call((self.ctx.rank + 1) % RANKS, "grow", seed, node).result()

    def after(self, seconds, *message):
        hold = self.ctx.peers.hold()

        def fire():
            with hold:
                self.ctx.peers.send(*message)

        threading.Timer(seconds, fire).start()

    def nest(self, depth):
        after = (self.ctx.rank + 1) % RANKS
        return depth and 1 + self.ctx.peers.call(after, "nest", depth - 1).result()

    def wait_for(self, path):
        while not path.exists():
            time.sleep(0.002)

    def wait_then(self, path, *message):
        self.wait_for(path)
        self.ctx.peers.send(*message)

    def ask(self, rank, *message):
        return self.ctx.peers.call(rank, *message).result()


def send(ctx, *message):
    ctx.peers.send(*message)


def seen(ctx):
    return ctx.worker.seen


def saved(folder):
    records = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return sorted(what for seen, _ in records for what in seen), [cuts for _, cuts in records]


def from_first(group):
    return group.options(ranks=[0], reply_from=0)


@pytest.fixture
def start(start_group):
    def start(worker=Relay, timeouts=None, on_event=None, **options):
        spec = GroupSpec(RANKS, process_group="none", timeouts=timeouts or Timeouts(drain=120))
        worker = functools.partial(worker, **options)
        return start_group(spec, worker=worker, on_event=on_event)

    return start


@pytest.mark.parametrize(
    ("length", "cut_every"),
    [(1000, 0), (2000, 21), pytest.param(10_000, 97, marks=pytest.mark.long)],
)
async def test_a_long_chain_closed_at_once_runs_every_hop_once(start, tmp_path, length, cut_every):
    async with start(folder=tmp_path, cut_every=cut_every) as group:
        await from_first(group).call(send, 1, "hop", 1, length)
    hops, cuts = saved(tmp_path)
    assert hops == list(range(1, length + 1))
    assert not cut_every or min(cuts) > 30


async def test_random_trees_closed_at_once_run_every_node_once_though_links_break(start, tmp_path):
    seeds = range(41, 41 + RANKS)
    async with start(folder=tmp_path, cut_every=41) as group:
        await group.call_each("grow", [(seed, "") for seed in seeds])
    grown, cuts = saved(tmp_path)
    assert grown == sorted(node for seed in seeds for node in nodes(seed))
    assert len(grown) > 1000
    assert min(cuts) > 5


async def test_the_close_waits_for_a_chain_while_every_rank_looks_idle(start, tmp_path):
    async with start(folder=tmp_path) as group:
        await from_first(group).call(send, 1, "wait_then", tmp_path / "go", 2, "hop", 1, 50)
        closing = asyncio.ensure_future(group.close())
        assert not (await asyncio.wait([closing], timeout=0.2))[0]
        assert group.status().state == "draining"
        with pytest.raises(CallError):
            await group.call(seen)
        (tmp_path / "go").touch()
        await closing
    assert saved(tmp_path)[0] == list(range(1, 51))


async def test_a_drain_waits_for_holds_and_leaves_the_group_ready(start):
    async with start() as group:
        for round in range(3):
            await group.call("after", 0.03, 2, "note", round)
            await group.drain()
            assert group.status().state == "ready"
            assert (await group.call(seen))[2].count(round) == RANKS


async def test_what_a_workers_close_sends_is_handled_too(start, tmp_path):
    def leave_mark(ctx, name):
        time.sleep(0.05)
        (tmp_path / name).touch()

    class Polite(Relay):
        def close(self):
            self.ctx.peers.send((self.ctx.rank + 1) % RANKS, leave_mark, str(self.ctx.rank))

    async with start(Polite):
        pass
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


async def test_a_rank_that_is_slow_to_exit_does_not_miss_the_peers_that_have_gone(start):
    class Slow(Relay):
        def close(self):
            if self.ctx.rank == 0:
                atexit.register(time.sleep, 2)
                self.ctx.peers.send(1, "note", "not acknowledged before rank 1 exits")

    async with start(Slow, Timeouts(heartbeat=1)) as group:
        await from_first(group).call("ask", 1, "note", "connected")
    assert group.status().state == "closed"


async def test_a_message_to_a_worker_that_is_still_being_built_waits_for_it(start, tmp_path):
    class Early(Relay):
        def __init__(self, ctx):
            super().__init__(ctx)
            if ctx.rank == 0:
                ctx.peers.send(1, "note", "early")
                (tmp_path / "sent").touch()
            self.wait_for(tmp_path / "sent")
            time.sleep(0.1 * ctx.rank)

    async with start(Early) as group:
        await group.drain()
        assert await group.call(seen) == [[], ["early"], []]


async def test_blocking_calls_nest_deeper_than_any_thread_pool(start):
    async with start() as group:
        assert await from_first(group).call("nest", 1000) == 1000
        assert await group.call("nest", 100) == [100] * RANKS


async def test_inspecting_a_rank_with_many_handlers_is_brief_and_collects_no_garbage(start):
    """A collection inside `sys._current_frames` can deadlock Python 3.11."""

    def descend(ctx, depth):
        if depth:
            return ctx.peers.call(ctx.rank, descend, depth - 1).result()
        ctx.state["bottom"].set()
        ctx.state["leave"].wait()

    def begin(ctx):
        def look():
            ctx.state["collecting"].append(gc.isenabled())
            return real()

        ctx.state.update(bottom=threading.Event(), leave=threading.Event(), collecting=[])
        real, sys._current_frames = sys._current_frames, look
        ctx.peers.send(ctx.rank, descend, 50)
        ctx.state["bottom"].wait()

    def end(ctx):
        ctx.state["leave"].set()
        return set(ctx.state["collecting"])

    async with start() as group:
        await from_first(group).call(begin)
        stacks = (await group.inspect())._evidence[0].view.threads.values()
        assert await from_first(group).call(end) == {False}
    assert len(stacks) <= 16
    assert any("leave" in frame.source for stack in stacks for frame in stack)


@pytest.mark.ranks(2, process_group="none")
@pytest.mark.long
def test_a_gibibyte_travels_in_one_message(ctx):
    def ends(ctx, tensor):
        return tensor.numel(), tensor[0].item(), tensor[-1].item()

    if ctx.rank == 0:
        tensor = torch.empty(1 << 30, dtype=torch.uint8)
        tensor[0], tensor[-1] = 1, 2
        assert ctx.peers.call(1, ends, tensor).result() == (1 << 30, 1, 2)


async def test_an_unknown_target_fails_a_call_and_the_group_lives(start):
    def ask(ctx):
        return repr(ctx.peers.call(1, "nets", 0).exception())

    async with start() as group:
        assert "did you mean 'nest'" in await from_first(group).call(ask)


@pytest.mark.ranks(2, process_group="none")
def test_a_forked_child_cant_write_to_its_parents_connections(ctx):
    if (pid := os.fork()) == 0:
        try:
            ctx.peers.send(1, "note", "from the child")
        except CallError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


async def test_a_wait_for_a_slow_reply_is_not_a_deadlock(start):
    def nap(ctx):
        time.sleep(1.5)
        return "rested"

    def ask(ctx):
        return ctx.rank or ctx.peers.call(1, nap).result()

    async with start(timeouts=Timeouts(deadlock=0.1)) as group:
        assert await group.call(ask) == ["rested", 1, 2]


async def test_a_peer_that_holds_its_gil_past_the_heartbeat_loses_nothing(start, tmp_path):
    def talk(ctx):
        if ctx.rank == 1:
            ctx.peers.call(0, "note", "ready").result()
            ctypes.PyDLL(None).sleep(3)
        elif ctx.rank == 0:
            while not ctx.worker.seen:
                time.sleep(0.002)
            time.sleep(0.05)
            return ctx.peers.call(1, lambda ctx, t: t.sum().item(), torch.ones(4 << 20)).result()

    async with start(timeouts=Timeouts(heartbeat=2)) as group:
        assert (await group.call(talk))[0] == 4 << 20


async def test_the_drains_deadline_names_the_pairs_behind_and_the_handlers(start, tmp_path):
    group = await start(timeouts=Timeouts(drain=0.5))
    await from_first(group).call(send, 1, "ask", 2, "wait_for", tmp_path / "never")
    with pytest.raises(GroupError) as caught:
        await group.close()
    error = caught.value
    assert (error.kind, error.phase, error.ranks) == ("timeout", "drain", (2,))
    for words in (
        "rank 2 is still running: wait_for from rank 1",
        "rank 1 awaits a reply in: ask from rank 0",
        "rank 0 -> rank 1: 1 sent, 0 handled",
        "rank 1 -> rank 2: 1 sent, 0 handled",
        "Timeouts.drain",
    ):
        assert words in str(error)


async def test_a_hold_that_is_never_released_is_named_at_the_deadline(start):
    def forget(ctx):
        ctx.peers.hold("upload")

    group = await start(timeouts=Timeouts(drain=0.5))
    await group.options(ranks=[1]).call(forget)
    with pytest.raises(GroupError, match="hold 'upload' from forget") as caught:
        await group.drain()
    assert (caught.value.kind, caught.value.ranks) == ("timeout", (1,))


async def test_an_endless_chain_fails_at_the_deadline(start):
    group = await start(timeouts=Timeouts(drain=0.5))
    await from_first(group).call(send, 1, "hop", 0, float("inf"))
    with pytest.raises(GroupError, match=r"rank \d -> rank \d: \d+ sent") as caught:
        await group.close()
    assert caught.value.kind == "timeout"


async def test_a_death_during_the_drain_fails_everything_that_is_pending(start, tmp_path):
    draining = threading.Event()
    group = await start(on_event=lambda event: event.kind == "draining" and draining.set())
    await from_first(group).call(send, 1, "ask", 2, "wait_for", tmp_path / "never")
    pending = [asyncio.ensure_future(each()) for each in (group.drain, group.wait, group.close)]
    assert await asyncio.to_thread(draining.wait, 30)
    os.kill(group.status().ranks[2].pid, signal.SIGKILL)
    errors = await asyncio.gather(*pending, return_exceptions=True)
    assert all(isinstance(error, GroupError) for error in errors)
    assert {(e.kind, e.phase, e.ranks, e.signal) for e in errors} == {
        ("exit", "drain", (2,), signal.SIGKILL)
    }


async def test_a_reply_that_the_caller_waits_for_as_a_rank_gets_an_error_too(start_group, tmp_path):
    spec = GroupSpec(RANKS, process_group="none", driver_rank=0)
    group = await start_group(spec, worker=Relay)
    reply = group.ctx.peers.call(1, "wait_for", tmp_path / "never")
    closing = asyncio.ensure_future(group.close())
    assert not (await asyncio.wait([closing], timeout=0.1))[0]
    os.kill(group.status().ranks[1].pid, signal.SIGKILL)
    with pytest.raises(GroupError) as caught:
        await closing
    assert caught.value.ranks == (1,)
    assert isinstance(reply.exception(30), coordinator.PeerLost)


async def test_a_living_peer_that_cant_be_reached_fails_the_group(start):
    def stop_listening(ctx):
        messenger = ctx.peers._messenger
        messenger._loop.call_soon_threadsafe(messenger._server._gate.close)
        while messenger._server._gate._listener.fileno() >= 0:
            time.sleep(0.002)

    group = await start(timeouts=Timeouts(heartbeat=2))
    await group.options(ranks=[1]).call(stop_listening)
    with pytest.raises(GroupError, match="rank 0 could not reach rank 1 at 127") as caught:
        await from_first(group).call("ask", 1, "note", "lost")
    assert (caught.value.kind, caught.value.ranks) == ("unreachable", (0, 1))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


async def test_a_strangers_bytes_are_never_unpickled_and_disturb_nothing(start, tmp_path):
    def peer_port(ctx):
        return ctx.peers._messenger._server._gate._listener.getsockname()

    frame = b"".join(frames.encode(Trap(tmp_path / "unpickled")))
    noise = random.Random(0).randbytes(100_000)
    attempts = [
        frame,
        bytes(64) + frame,
        pickle.dumps(Trap(tmp_path / "unpickled")),
        noise,
        b"\xff",
    ]
    with contextlib.ExitStack() as silent:
        async with start(folder=tmp_path) as group:
            addresses = await group.call(peer_port)
            await from_first(group).call(send, 1, "hop", 1, 1000)
            for address in addresses:
                assert address[0] == "127.0.0.1"
                silent.enter_context(socket.create_connection(address))
                for data in attempts:
                    with socket.create_connection(address, 30) as sock:
                        assert len(say(sock, data)) <= 32
    assert not (tmp_path / "unpickled").exists()
    assert saved(tmp_path)[0] == list(range(1, 1001))


def say(sock, data):
    """What the other end says before it hangs up."""
    heard = b""
    with contextlib.suppress(ConnectionError):
        sock.sendall(data.ljust(64))
        while part := sock.recv(1024):
            heard += part
    return heard
