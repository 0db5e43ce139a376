"""A handler may run between any two bytecodes of ours, and use the context."""

import os
import signal
import socket
import sys
import threading
import time

import pytest

from coordinator import GroupError, GroupSpec
from coordinator.control.engine.pending import PendingRequests
from coordinator.rank.peers.connection import PeerConnection
from coordinator.rank.sender import Sender
from coordinator.wire.frames import Reader
from tests.support import Events, wait_until


def tick(ctx, handler, interval=0.001):
    signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, interval, interval)


def test_progress_from_a_handler_damages_no_result(start_group):
    def step(ctx):
        tick(ctx, lambda: ctx.progress("tick"))
        return bytes(40 << 20)

    with start_group.blocking(GroupSpec(1)) as group:
        assert all(group.call(step) == [bytes(40 << 20)] for _ in range(3))


def test_handlers_do_not_wait_inside_each_other_for_a_large_send():
    ours, theirs = socket.socketpair()
    sender, reader, received, handled = Sender(ours), Reader(), [], threading.Semaphore(0)

    def handler(*_):
        sender.send("tick")
        handled.release()

    def interrupt():  # A signal that comes just before a wait does not end it, so there are more.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return handled.acquire(timeout=0.5)

    def interrupt_then_read():
        theirs.recv(1, socket.MSG_PEEK)
        received.append(any(interrupt() for _ in range(40)))
        while len(received) < 3:
            received.extend(reader.read(theirs.recv_into))

    before = signal.signal(signal.SIGUSR1, handler)
    with ours, theirs:
        (agent := threading.Thread(target=interrupt_then_read)).start()
        sender.send(bytes(8 << 20))
        agent.join()
    signal.signal(signal.SIGUSR1, before)
    assert received[:3] == [True, bytes(8 << 20), "tick"]


def test_the_users_alarm_does_not_end_the_closes_wait_for_a_thread(start_group, tmp_path):
    def last_work(main):
        wait_until(lambda: not main.is_alive(), pause=0.001)  # The close is waiting for us.
        os.kill(os.getpid(), signal.SIGALRM)
        time.sleep(0.2)
        (tmp_path / "done").touch()

    def step(ctx):
        signal.signal(signal.SIGALRM, lambda *_: None)
        threading.Thread(target=last_work, args=[threading.current_thread()]).start()

    with start_group.blocking(GroupSpec(1), on_event=(events := Events())) as group:
        group.call(step)
    assert ((tmp_path / "done").exists(), events.of("notice")) == (True, [])


def test_a_handler_that_raises_during_a_send_leaves_the_frame_whole():
    handled = threading.Event()

    def interrupt(*_):
        if not handled.is_set():
            handled.set()
            raise TimeoutError

    def interrupt_once_it_writes():
        theirs.recv(1, socket.MSG_PEEK)
        while not handled.wait(0.05):  # Python misses one that comes just before it blocks.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    ours, theirs = socket.socketpair()
    before, received, reader = signal.signal(signal.SIGUSR1, interrupt), [], Reader()
    signaller = threading.Thread(target=interrupt_once_it_writes)
    with ours, theirs:
        try:
            with pytest.raises(TimeoutError):
                signaller.start()
                Sender(ours).send(bytes(8 << 20))
        finally:
            handled.set()
            signaller.join()
            signal.signal(signal.SIGUSR1, before)
        theirs.settimeout(60)
        while not received:
            received += reader.read(theirs.recv_into)
    assert received == [bytes(8 << 20)]


def note(ctx, what):
    ctx.state.setdefault("seen", []).append(what)


def test_a_handler_may_send_and_hold_while_it_interrupts_a_send(start_group):
    def step(ctx):
        def handler(*_):
            ctx.peers.send(1, note, "inner")
            ctx.peers.hold().release()

        def interrupted(*args):  # Where the link's lock is held.
            PeerConnection._write = write
            signal.raise_signal(signal.SIGUSR1)
            return write(*args)

        ctx.peers.call(1, note, "connect").result()
        signal.signal(signal.SIGUSR1, handler)
        write, PeerConnection._write = PeerConnection._write, interrupted
        ctx.peers.send(1, note, "outer")

    with start_group.blocking(GroupSpec(2)) as group:
        group.options(ranks=[0], timeout=20).call(step)
        group.drain()
        assert group.call(lambda ctx: ctx.state.get("seen"))[1] == ["connect", "outer", "inner"]


@pytest.mark.parametrize("place", ["encode", "_write"])
def test_a_handler_that_raises_inside_a_send_loses_no_message(start_group, place):
    def step(ctx):
        ctx.peers.call(1, note, 0).result()
        owner = PeerConnection if place == "_write" else sys.modules[PeerConnection.__module__]
        real = getattr(owner, place)

        def interrupted(*args):
            setattr(owner, place, real)
            raise TimeoutError

        setattr(owner, place, interrupted)
        with pytest.raises(TimeoutError):
            ctx.peers.send(1, note, 1)
        ctx.peers.send(1, note, 2)

    with start_group.blocking(GroupSpec(2)) as group:
        group.options(ranks=[0]).call(step)
        group.drain()
        assert group.call(lambda ctx: ctx.state.get("seen"))[1] == [0, 1, 2]


def test_a_handlers_timeout_is_its_ranks_error(start_group):
    def step(ctx):
        def overdue():
            raise TimeoutError("the user's own limit")

        signal.signal(signal.SIGALRM, lambda *_: overdue())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while os.getpid():
            ctx.progress("busy")

    with pytest.raises(GroupError, match="the user's own limit"):
        start_group.blocking(GroupSpec(1)).call(step)


def test_the_callers_handler_may_wait_for_the_groups_end_while_it_interrupts_a_request():
    pending, answers = PendingRequests(), []

    def interrupted(request_id):
        ending = threading.Thread(target=pending.end_all, daemon=True)
        ending.start()
        ending.join(20)
        assert not ending.is_alive()

    pending.add(answers.append, interrupted)
    assert answers == [None]
