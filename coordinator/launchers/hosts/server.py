"""The coordinating node's connections to the others. They outlast any one group."""

import asyncio
import contextlib
import os
import signal
import socket
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ...model.errors import Eviction, unreachable
from ...model.text import signal_name
from ...system.addresses import plain_ip
from ...system.executors import call_soon
from ...system.processes import FORWARDED_SIGNALS
from ...system.threads import daemon_thread
from ...wire.auth import AuthListener
from ...wire.channel import Channel
from . import messages as m
from .roster import ANSWER_LIMIT, Roster, RosterEntry
from .token import JoinToken

T = TypeVar("T")
#: The first word of a wait comes after this long. It is repeated when it changes, or is this old.
_FIRST_WORD, _REPEAT = 2.0, 60.0
_RELEASE_LIMIT = 15.0
#: For a node that is writing its last output to answer a ping.
_WRITER_LIMIT = 5.0
#: For all nodes to write their last output. One that takes longer goes on after the job's end.
_WRITING_LIMIT = 600.0
_servers: "weakref.WeakSet[JoinServer]" = weakref.WeakSet()


@dataclass(eq=False, kw_only=True)
class JoinedNode(RosterEntry):
    channel: Channel
    sock: socket.socket
    #: Ours, as that node reached it.
    our_address: str
    #: By lease: its latest answer, if it has given one.
    leases: dict[int, m.Opened | m.OpenFailed | None] = field(default_factory=dict)
    survivors: dict[int, tuple[int, ...]] = field(default_factory=dict)
    #: It has been told that it waits for a restart.
    is_spare: bool = False
    #: Whether it could write all of its ranks' output, once it has said.
    wrote_output: bool | None = None

    def ping(self) -> None:
        self.unanswered += 1
        self.channel.send(m.Ping())


class JoinServer:
    """Has a thread and a loop of its own. `run`, `broadcast` and `close` are for other threads."""

    def __init__(
        self,
        listener: socket.socket,
        token: JoinToken,
        job_id: str,
        roster: Roster[JoinedNode],
        on_signal: Callable[[int, str], object] | None,
    ) -> None:
        self.token, self.roster, self.port = token, roster, int(listener.getsockname()[1])
        #: Gets a signal's number and its node. Without it, a node that is told to stop leaves.
        self._on_signal = on_signal
        #: The job would restart without a node, so a SIGTERM there may be meant for it alone.
        self.outlives_nodes = False
        #: For each group that has its nodes: tells its user of something that is no failure.
        self.notifiers: dict[int, Callable[[str], None]] = {}
        self._greeting = m.greeting(job_id)
        self._sockets = weakref.WeakSet([listener])
        self._channels: set[Channel] = set()
        self._gathering = 0
        self._changed, self._status = asyncio.Event(), Future[int]()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = daemon_thread("nodes", self._run, listener)
        self._thread.start()
        _servers.add(self)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """One of the coroutines below."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def broadcast(self, message: m.News | m.Failure) -> None:
        call_soon(self._loop, self._tell_all, message)

    def close(self, status: int) -> None:
        """Every node exits with `status`. Blocks briefly."""
        self._status.set_result(status)
        self._thread.join(5 * ANSWER_LIMIT)

    # On the server's thread

    async def gather(
        self, waiting: Callable[[str], object], limit: float
    ) -> list[JoinedNode] | None:
        """The nodes for a group, once there are enough; or None if there are not in `limit`."""
        self._gathering += 1
        try:
            return await self._gather(waiting, self._loop.time() + limit)
        finally:
            self._gathering -= 1

    async def _gather(
        self, waiting: Callable[[str], object], deadline: float
    ) -> list[JoinedNode] | None:
        roster, began, told = self.roster, self._loop.time(), ""
        for node in self.roster.members:
            node.ping()
        speak_at = began + _FIRST_WORD
        while (ready_at := roster.ready_at(began)) is None or self._loop.time() < ready_at:
            now, others = self._loop.time(), roster.describe_others(socket.gethostname())
            if ready_at is None and now >= deadline:
                return None
            text = "; ".join([f"waiting for {roster.describe_missing()} to join", *others])
            if now >= began + _FIRST_WORD and (text != told or now >= speak_at):
                told, speak_at = text, now + _REPEAT
                waiting(text)
                self._tell_all(m.News(text))
            await self._next_change(min(speak_at, ready_at or deadline) - now)
        seated = roster.seat()
        for node in roster.members:
            node.is_spare = False
            if not node.seat and node.failures:
                node.is_spare = True
            elif not node.seat:
                self._put_off(node)
        return seated

    async def open(self, requests: Mapping[JoinedNode, m.Open]) -> dict[JoinedNode, m.Opened]:
        """Has each node ready an agent. The caller sets the time limit."""
        for node, request in requests.items():
            node.leases[request.lease] = None
            m.limit_silence(node.sock, request.silence)
            node.channel.send(request)
        opened: dict[JoinedNode, m.Opened] = {}
        while True:
            for node, request in requests.items():
                if isinstance(answer := node.leases.get(request.lease), m.OpenFailed):
                    text = f"{node} could not start its agent: {answer.reason}"
                    raise unreachable(text, request.ranks)
                if node.channel.closed:
                    raise unreachable(f"{node} was lost before its ranks started", request.ranks)
                opened |= {node: answer} if answer else {}
            if len(opened) == len(requests):
                return opened
            await self._next_change()

    async def watch(self, requests: Mapping[JoinedNode, m.Open]) -> None:
        """Raises when one of these nodes wants to leave. A lost one shows by its agent."""
        while not (node := next((each for each in requests if each.leaving), None)):
            await self._next_change()
        text = f"{node} was told to stop by {signal_name(node.leaving or 0)}"
        if self._on_signal:
            raise Eviction(text, requests[node].ranks, node.leaving or 0)
        raise unreachable(text, requests[node].ranks)

    async def release(self, lease: int, broken: Mapping[JoinedNode, bool]) -> list[int]:
        """Waits only for nodes that must end their agent, and that answer. Returns survivors."""

        def awaited(patient: bool) -> bool:
            pending = (node for node in broken if broken[node] and lease in node.leases)
            return any(not n.channel.closed and (patient or not n.unanswered) for n in pending)

        for node in broken:
            node.channel.send(m.Release(lease, broken[node]))
            if broken[node]:
                node.ping()
        await self._wait_while(partial(awaited, patient=True), ANSWER_LIMIT)
        await self._wait_while(partial(awaited, patient=False), _RELEASE_LIMIT)
        return [pid for node in broken for pid in node.survivors.pop(lease, ())]

    async def write_output(self, overdue: Callable[[str], object]) -> list[JoinedNode]:
        """Has the nodes write their last output, and returns those that lost some of it.

        A node that is silent is not waited for. `overdue` is told of those that take too long.
        """
        writing = nodes = [node for node in self.roster.members if node.seat]
        deadline = self._loop.time() + _WRITING_LIMIT
        for node in nodes:
            node.channel.send(m.WriteOutput())

        def unfinished() -> list[JoinedNode]:
            return [
                node for node in writing if node.wrote_output is None and not node.channel.closed
            ]

        while writing := unfinished():
            if self._loop.time() >= deadline:
                late = ", ".join(map(str, writing))
                overdue(
                    f"the job ends while {late} still writes output, after {_WRITING_LIMIT:g} s"
                )
                break
            for node in writing:
                node.ping()
            await self._wait_while(lambda: bool(unfinished()), _WRITER_LIMIT)
            writing = [node for node in writing if not node.unanswered]
        return [node for node in nodes if node.wrote_output is False]

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        gate = AuthListener(listener, self.token.key, self._admit, self._wrong_token)
        status = await asyncio.wrap_future(self._status)
        gate.close()
        for node in self.roster.members:
            node.channel.send(m.JobEnded(status))
        # They hang up first. A close of ours could discard what they have not yet read.
        await self._wait_while(
            lambda: any(not node.unanswered for node in self.roster.members), 2 * ANSWER_LIMIT
        )
        for channel in self._channels:
            channel.close()

    def _admit(self, sock: socket.socket) -> None:
        def greet(greeting: tuple[str, str]) -> None:
            channel.on_message = join
            if problem := m.disagreement(greeting, self._greeting):  # It sees that too, and leaves.
                self._note_refusal(theirs, problem)

        def join(request: m.Join) -> None:
            node = JoinedNode(request, channel=channel, sock=sock, our_address=ours)
            channel.on_message = partial(self._receive, node)
            channel.on_close = partial(self._remove, node)
            self._add(node)

        try:
            ours, theirs = plain_ip(sock.getsockname()[0]), plain_ip(sock.getpeername()[0])
        except OSError:  # It has gone again.
            sock.close()
            return
        m.limit_silence(sock, m.FIRST_SILENCE)
        channel = Channel(sock, greet, lambda: self._channels.discard(channel))
        self._sockets.add(sock)
        self._channels.add(channel)
        channel.send((*self._greeting, socket.gethostname()))

    def _add(self, node: JoinedNode) -> None:
        if self._status.done():
            node.channel.send(m.JobEnded(self._status.result()))
        elif problem := self.roster.objection(node.join):
            self._refuse(node, problem)
        else:
            self.roster.members.append(node)
            self.roster.arrived_at = self._loop.time()
            # A restarted node may be here before we know that its last life has ended.
            for rival in self.roster.rivals(node):
                rival.ping()
            if self.notifiers and not (self._gathering or self.roster.rivals(node)):
                self._put_off(node)
        self._announce()

    def _put_off(self, node: JoinedNode) -> None:
        node.is_spare, text = True, "the job's size is fixed until a restart"
        node.channel.send(m.News(f"{text}, so this node waits for one"))
        self._notify(f"{node} has joined, and waits: {text}")

    def _receive(self, node: JoinedNode, message: object) -> None:
        match message:
            case m.Ping():
                node.channel.send(m.Pong())
            case m.Pong():
                node.unanswered -= 1
                self._settle_claim(node)
            case m.Opened() | m.OpenFailed():
                node.leases[message.lease] = message
            case m.Released():
                node.leases.pop(message.lease, None)
                node.survivors |= {message.lease: message.survivors} if message.survivors else {}
            case m.OutputWritten():
                node.wrote_output = message.whole
            case m.Signalled() if self._on_signal and self._is_for_all(message.number, node):
                self._on_signal(message.number, str(node))
            case m.Signalled() if message.number not in FORWARDED_SIGNALS:
                node.leaving = message.number
        # Slurm may end a whole step when one task exits, while the others' ranks still save.
        if node.leaving and not node.leases and not (node.is_spare and node.join.slurm_name):
            node.channel.send(m.JobEnded(128 + node.leaving))
            self._leave(node)
        self._announce()

    def _is_for_all(self, number: int, node: JoinedNode) -> bool:
        return not (node.is_spare or (number == signal.SIGTERM and self.outlives_nodes))

    def _settle_claim(self, node: JoinedNode) -> None:
        """Two that answer are two nodes. The one in the group stays, or else the earlier one."""
        claimants = [node, *self.roster.rivals(node)]
        alive = [each for each in self.roster.members if each in claimants and not each.unanswered]
        for extra in sorted(alive, key=lambda each: not each.seat)[1:]:
            self._refuse(extra, f"another node has --node-rank {extra.join.node_rank} too")

    def _refuse(self, node: JoinedNode, reason: str) -> None:
        node.channel.send(m.Refused(reason))
        self._leave(node)
        self._note_refusal(node.host, reason)

    def _wrong_token(self, address: str) -> None:
        self._note_refusal(plain_ip(address), "it did not prove the token")

    def _note_refusal(self, who: str, reason: str) -> None:
        if self.roster.note_refusal(text := f"turned away {who}: {reason}"):
            self._notify(text)
            self._announce()

    def _leave(self, node: JoinedNode) -> None:
        if node in self.roster.members:
            self.roster.members.remove(node)

    def _remove(self, node: JoinedNode) -> None:
        self._channels.discard(node.channel)
        self._leave(node)
        self._announce()

    def _tell_all(self, message: m.News | m.Failure) -> None:
        """So that it stands once in each log. A command has printed it to its own."""
        told = {m.own_log()} if self._on_signal else set()
        for node in self.roster.members:
            if node.join.log is None or node.join.log not in told:
                told.add(node.join.log)
                node.channel.send(message)
            elif isinstance(message, m.Failure):
                node.channel.send(message._replace(is_printed=False))

    def _notify(self, text: str) -> None:
        for notify in list(self.notifiers.values()):
            notify(text)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self, limit: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):  # Time is a change too.
            await asyncio.wait_for(self._changed.wait(), limit)

    async def _wait_while(self, condition: Callable[[], bool], limit: float) -> None:
        deadline = self._loop.time() + limit
        while condition() and (left := deadline - self._loop.time()) > 0:
            await self._next_change(left)


def _let_go_in_fork() -> None:
    """Or a fork that outlived the caller would keep the nodes, and their ranks, waiting."""
    for server in _servers:
        for sock in server._sockets:
            sock.close()


os.register_at_fork(after_in_child=_let_go_in_fork)
