"""One rank's messages: counts them, routes them, and pairs replies with calls."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from ...diagnosis.evidence import Counters
from ...model.errors import PeerLost
from ...protocol.messages import Address, Payload
from ...protocol.termination import MessageCounter, summarize
from ...system import log
from ...system.executors import call_soon
from ...system.threads import daemon_thread
from ...wire import auth
from . import limits
from .connection import BorrowedFrame, PeerConnection
from .credit import Credit
from .handlers import Handlers
from .jobs import current, reentry
from .messages import (
    CALL,
    ERROR,
    SEND,
    LocalEnd,
    PeerMessage,
    Target,
    borrowed_bytes,
    cost,
    name_of,
    pack_request,
    snapshot,
)
from .pool import HandlerPool
from .reply import Reply
from .server import PeerServer

#: How long `close` waits for the loop, and then for handlers that are still running.
_CLOSE_SOCKETS, _CLOSE_THREADS = 2.0, 0.2


class Messenger:
    """Starts no thread and dials nobody until it is used. Only `listen` needs the loop's thread."""

    def __init__(self, local: LocalEnd) -> None:
        self.rank, self._loop, self._settings = local.identity.rank, local.loop, local.settings
        self._abort, self._local = local.fail, local._replace(fail=self.fail)
        self._pool = HandlerPool(self._local)
        self._handlers = Handlers(self, self._pool, self._local)
        self._server: PeerServer | None = None
        self._call_ids = itertools.count(1)
        # Guards everything below. Nothing else is locked, and no user code runs, while it is held.
        self._lock = threading.Lock()
        self._counter = MessageCounter()
        self._credits: dict[int, Credit] = {}
        self._connections: dict[int, PeerConnection] = {}
        self._pending: dict[int, Reply] = {}
        #: A release takes its hold out without the lock, and the next snapshot counts that.
        self._holds: dict[int, str] = {}
        self._unfinished_holds = 0
        self._freed_here = 0
        self._closed = False

    async def listen(self) -> Address:
        listener, address = auth.listen(self._local.identity.address)
        self._server = PeerServer(listener, self._settings.secret, self._deliver)
        return cast(Address, address)

    def counters(self) -> Counters:
        with self._lock:
            holds = list(self._holds.copy().values())
            self._counter.finished(self.rank, self._unfinished_holds - len(holds))
            self._unfinished_holds = len(holds)
            counters = self._counter.snapshot()
        running, waiting = holds, list[str]()
        for job in self._pool.unfinished():
            (waiting if job.waits else running).append(f"{job.name} from rank {job.sender}")
        return counters._replace(running=summarize(running), waiting=summarize(waiting))

    def was_used(self) -> bool:
        with self._lock:
            counters = self._counter.snapshot()
        return bool(counters.sent or counters.handled)

    def busy(self) -> bool:
        with self._lock:
            unanswered = self._pending or any(credit.owed for credit in self._credits.values())
            outstanding = bool(unanswered or self._holds)
        return outstanding or self._pool.busy()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            pending, self._pending = self._pending, {}
        threads = self._handlers.close()
        for credit in self._credits.values():
            credit.close()
        settled = [reply._settle(ERROR, self._ended()) for reply in pending.values()]
        if callbacks := list(filter(None, settled)):
            threads.append(daemon_thread("peer-callbacks", _run_last_callbacks, callbacks))
            threads[-1].start()
        if self._close_sockets():
            deadline = time.monotonic() + _CLOSE_THREADS
            for thread in set(threads) - {threading.current_thread()}:
                thread.join(max(deadline - time.monotonic(), 0))

    # For `Peers`

    def send(self, receiver: int, target: Target, args: tuple[Any, ...]) -> None:
        name = name_of(target)
        self.dispatch(receiver, (SEND, 0, 0, name, self._pack(receiver, name, target, args)))

    def request(self, receiver: int, target: Target, args: tuple[Any, ...]) -> Reply:
        name, call_id, job = name_of(target), next(self._call_ids), current.get()
        if job is not None:
            self._pool.check_nesting()
        body = self._pack(receiver, name, target, args)
        reply = Reply(self._handlers, name)
        self.dispatch(receiver, (CALL, call_id, job.depth + 1 if job else 1, name, body), reply)
        return reply

    def hold(self, name: str) -> Callable[[], None]:
        call_id, unreleased = next(self._call_ids), [name]

        def begin() -> None:
            with self._lock:
                self._check_open()
                self._counter.sending(self.rank)
                self._holds[call_id] = name
                self._unfinished_holds += 1
            if not unreleased:  # A signal handler took and released it before this could run.
                release()

        def release() -> None:
            # A finaliser may run this on a thread that has the lock.
            unreleased.clear()
            self._holds.pop(call_id, None)

        reentry.run(begin)
        return release

    # For `Handlers`

    def dispatch(self, receiver: int, message: PeerMessage, reply: Reply | None = None) -> None:
        """When it returns, the message no longer refers to the user's memory."""
        if type(body := message[-1]) is bytes:
            reentry.run(self._dispatch, receiver, message, reply, None)
        elif borrowed_bytes(body) < limits.UNCOPIED or receiver == self.rank or reentry.inside:
            reentry.run(self._dispatch, receiver, (*message[:-1], snapshot(body)), reply, None)
        else:
            borrowed = BorrowedFrame()
            try:
                reentry.run(self._dispatch, receiver, message, reply, borrowed)
                self._connections[receiver].wait_while_reading(borrowed)
            finally:
                if connection := self._connections.get(receiver):
                    reentry.run(connection.copy_if_kept, borrowed)

    def _dispatch(
        self,
        receiver: int,
        message: PeerMessage,
        reply: Reply | None,
        borrowed: BorrowedFrame | None,
    ) -> None:
        """A signal handler may raise at any call in here. What was counted is then still sent."""
        amount, counted, kept = cost(message[-1]), False, [False]
        try:
            with self._lock:
                self._check_open()
                if receiver not in self._credits:
                    credit = Credit(receiver)
                    if receiver != self.rank:
                        self._connections[receiver] = PeerConnection(self._local, receiver, credit)
                    self._credits[receiver] = credit
                self._counter.sending(receiver)
                self._credits[receiver].charged += amount
                if reply is not None:
                    self._pending[message[1]] = reply
                counted = True
            if receiver == self.rank:
                self._deliver(receiver, message)
            else:
                self._connections[receiver].send(message, kept, borrowed)
        except BaseException:
            if counted and (connection := self._connections.get(receiver)):
                connection.reconnect()
                if not kept[0]:
                    connection.send(message, kept, borrowed)
            raise

    def free(self, sender: int, amount: int) -> None:
        if sender == self.rank:
            with self._lock:
                self._freed_here = freed = self._freed_here + amount
            self._credits[sender].restore(freed)
        elif self._server is not None:
            self._server.free(sender, amount)

    def finished(self, sender: int) -> None:
        with self._lock:
            self._counter.finished(sender)

    def fail(self, error: BaseException) -> None:
        if not self._closed:
            self._abort(error)

    def _pack(self, receiver: int, name: str, target: Target, args: tuple[Any, ...]) -> Payload:
        if credit := self._credits.get(receiver):
            if current.get() is None and not reentry.inside:
                credit.wait_for_credit(self._settings.spec.timeouts.collective)
            else:
                credit.check_hard_limit()
        return pack_request(target, args, name)

    def _deliver(self, sender: int, message: PeerMessage) -> None:
        kind, call_id, _, _, body = message
        if kind in (SEND, CALL):
            self._handlers.submit(sender, message)
            return
        self.free(sender, cost(body))
        with self._lock:
            reply = self._pending.pop(call_id, None)
        if reply is not None and (callbacks := reply._settle(kind, body)):
            self._handlers.submit_callbacks(sender, message, callbacks)
        else:
            self.finished(sender)

    def _check_open(self) -> None:
        if self._closed:
            raise self._ended()

    def _ended(self) -> PeerLost:
        return PeerLost(f"rank {self.rank} has left its group, which has closed or failed")

    def _close_sockets(self) -> bool:
        """Whether this thread is free to wait, that is, not the loop's."""
        done = threading.Event()

        def close() -> None:
            for part in (*self._connections.values(), self._server):
                if part is not None:
                    with contextlib.suppress(RuntimeError):  # The loop has closed.
                        part.close()
            done.set()

        with contextlib.suppress(RuntimeError):  # No loop runs on this thread.
            if asyncio.get_running_loop() is self._loop:
                close()
                return False
        if self._loop.is_running():
            call_soon(self._loop, close)
            done.wait(_CLOSE_SOCKETS)
        else:
            close()
        return True


def _run_last_callbacks(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        with log.ignoring("run a done-callback after the group's end", Exception):
            callback()
