"""The agent: one for each host, without torch. It serves one group at a time."""

import asyncio
import contextlib
import math
import os
import socket
from typing import Any

from ..diagnosis.evidence import HostFailed
from ..protocol.messages import Kill, Resume
from ..system import log, processes
from ..system.executors import on_loop_error
from ..system.network import keep_alive
from ..system.syscalls import pidfd_open
from ..wire.auth import AuthListener
from ..wire.channel import Channel
from .children import Children
from .kept import KeptFiles
from .session import Arrivals, NodeConsole, Session, failure_of
from .spawn.template_pool import TemplatePool
from .spawn.template_process import TemplateProcess


def _enable_keepalive(sock: socket.socket, heartbeat: float) -> None:
    """Fail this silent connection when the other *kernel* stops answering.

    A heartbeat from the caller would not do: a caller that is stopped or busy is no fault.
    """
    if math.isfinite(heartbeat):
        interval = min(max(1, math.ceil(heartbeat / 3)), 32767)
        keep_alive(sock, interval, interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


class Agent:
    def __init__(self, early: TemplateProcess | None) -> None:
        self._children = Children()
        self._templates = TemplatePool(self._children, early)
        self._session: Session | None = None
        #: Hosted ranks may dial in before the `Launch` that announces them has been read.
        self._early: Arrivals = []
        self._node: NodeConsole | None = None
        self._loop = asyncio.get_running_loop()

    async def run(self, listener: socket.socket, secret: bytes, keeper: int, owner: int) -> None:
        for number in processes.JOB_SIGNALS:
            self._loop.add_signal_handler(number, self._signalled, number)  # See `keeper.keep`.
        on_loop_error(self._loop, self._failed)
        orphaned = asyncio.Event()
        pidfds = [pidfd_open(pid) for pid in (keeper, owner)]
        for pidfd in pidfds:
            self._loop.add_reader(pidfd, orphaned.set)
        gate = AuthListener(listener, secret, self._admit)
        if os.getppid() == keeper:
            await orphaned.wait()
        for pidfd in pidfds:
            self._loop.remove_reader(pidfd)
        gate.close()
        if session := self._session:
            if processes.wait_for_exit(owner, 0):
                session.uplink.channel.close()  # To a coordinator elsewhere, the host is lost.
            else:
                session.uplink.send(HostFailed("exit", "the keeper process died"))
            session.end(Kill(0, clean=False))
            assert session.sweeping
            await session.sweeping
        await self._children.sweep()

    def _signalled(self, number: int) -> None:
        if self._session:
            self._session.grace.note_own_signal(number)

    def _failed(self, error: BaseException) -> None:
        if self._session:
            log.debug("the agent failed", error=error)
            self._session.uplink.send(failure_of(error))

    def _admit(self, sock: socket.socket) -> None:
        def greet(greeting: tuple[Any, ...]) -> None:
            match greeting:
                case ("group", group):
                    self._begin(group, channel)
                case ("keepalive", group, heartbeat):
                    _enable_keepalive(sock, heartbeat)
                    channel.on_close = lambda: self._cut_off(group)
                case ("keep", group, host, heartbeat):
                    if sock.family != socket.AF_UNIX:
                        _enable_keepalive(sock, heartbeat)
                    kept = KeptFiles(group, host)
                    channel.on_message, channel.on_close = lambda _: kept.trim(), kept.close
                case ("console", launch_fields):
                    self._node = NodeConsole(channel, launch_fields)
                    channel.on_message = lambda message: self._hear_node(channel, message)
                    channel.send("attached")
                case (name, rank, pid):
                    self._attach(name, rank, pid, channel)

        channel = Channel(sock, greet, lambda: None)

    def _begin(self, group: str, channel: Channel) -> None:
        if self._session and not (self._session.sweeping and self._session.sweeping.done()):
            channel.close()
            return
        parts = self._children, self._templates, self._early, self._node
        self._session = Session(group, channel, *parts)

    def _hear_node(self, console: Channel, message: Resume | str) -> None:
        """Any other message says that it has lost the coordinator, perhaps before it dialled us."""
        if isinstance(message, Resume):
            if self._session:
                self._session.receive(message)
        elif self._session and not (self._session.sweeping and self._session.sweeping.done()):
            self._session.abandon()
        else:
            console.send("unused")

    def _cut_off(self, group: str) -> None:
        if self._session and self._session.group == group:
            self._session.abandon()

    def _attach(self, name: str, rank: int, pid: int, channel: Channel) -> None:
        channel.on_message = lambda _: None
        self._early.append((name, rank, pid, channel))
        if self._session:
            self._session.adopt_arrivals()


def serve(
    listener: int, secret: bytes, keeper: int, owner: int, early: TemplateProcess | None
) -> None:
    processes.set_name("coord-agent")

    async def main() -> None:
        await Agent(early).run(socket.socket(fileno=listener), secret, keeper, owner)

    with contextlib.suppress(ProcessLookupError):  # The keeper or the owner is already gone.
        asyncio.new_event_loop().run_until_complete(main())
