"""An agent's hold on one rank: its process, its two channels and its output."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..diagnosis.evidence import RankView
from ..protocol.messages import REAP_LIMIT, Depth, Failed, Hello, Inspect, RankSlot, Viewed
from ..system import processes
from ..system.syscalls import pidfd_open, pidfd_send_signal
from ..wire.channel import Channel
from .inspect.inspection import InspectionTarget
from .output import OutputPipe
from .uplink import Uplink

if TYPE_CHECKING:
    import psutil


class RankHandle:
    def __init__(
        self, slot: RankSlot, uplink: Uplink, on_exit: Callable[["RankHandle", int | None], None]
    ) -> None:
        self.rank, self.hosted = slot.rank, slot.hosted
        self.pid = 0
        self.alive = False
        self.channels: dict[str, Channel] = {}
        self._uplink, self._on_exit = uplink, on_exit
        self._pipes: list[OutputPipe] = []
        self._hello: Hello | None = None
        self._asked: dict[int, asyncio.Future[RankView]] = {}
        self._ids = itertools.count()
        self._pidfd: int | None = None
        self._gone = asyncio.Event()
        #: What an actor has started, noted while that can still be seen.
        self._family: set[psutil.Process] = set()
        self._loop = asyncio.get_running_loop()

    def open_descriptors(self, closing: contextlib.ExitStack) -> list[int]:
        """The four descriptors of a process of ours. `closing` closes our copies of them."""
        fds = []
        for stream in ("stdout", "stderr"):
            self._pipes.append(OutputPipe(partial(self._uplink.output, self.rank, stream)))
            self._pipes[-1].is_congested = self._uplink.is_congested
            fds.append(self._pipes[-1].write_end)
            closing.callback(os.close, fds[-1])
        for name in ("steps", "side"):
            ours, theirs = socket.socketpair()
            fds.append(closing.enter_context(theirs).fileno())
            # A closed socket is no death notice: a grandchild may hold it open, or close it.
            self.channels[name] = Channel(ours, self._heard, lambda: None)
        return fds

    def adopt(self, name: str, channel: Channel, pid: int) -> None:
        """A hosted rank has dialled in."""
        self.channels[name] = channel
        channel.on_message = self._heard
        channel.on_close = self._hung_up
        if not self.pid:
            self.pid, self.alive = pid, True
            with contextlib.suppress(ProcessLookupError):
                self._pidfd = pidfd_open(pid)
                self._loop.add_reader(self._pidfd, self._host_died, self._pidfd)

    def _hung_up(self) -> None:
        self._loop.call_later(1, self.exited, None)  # If it has died, the pidfd knows more.

    def _host_died(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        self._gone.set()
        self.exited(processes.foreign_status(self.pid, pidfd))

    def exited(self, status: int | None) -> None:
        if self.alive:
            self.alive = False
            self.catch_up()
            self._on_exit(self, status)

    def catch_up(self) -> None:
        """Pass on everything that the rank has said so far."""
        for channel in self.channels.values():
            channel.poll()
        if not self.alive:
            for pipe in self._pipes:
                pipe.catch_up()

    @property
    def last_stderr(self) -> tuple[str, ...]:
        return tuple(self._pipes[1].tail) if self._pipes else ()

    def _heard(self, message: Any) -> None:
        if type(message) is tuple:
            self._uplink.done(message)
        elif isinstance(message, Hello):
            self._hello = message
        elif isinstance(message, Viewed):
            if (future := self._asked.get(message.id)) and not future.done():
                future.set_result(message.view)
        else:
            if isinstance(message, Failed) and message.step is not None:
                self._uplink.settle(message.step)
            self._uplink.send(message)

    async def _ask(self, depth: Depth) -> RankView:
        number = next(self._ids)
        self._asked[number] = self._loop.create_future()
        try:
            self.channels["side"].send(Inspect(number, depth))
            return await self._asked[number]
        finally:
            del self._asked[number]

    def target(self, depth: Depth) -> InspectionTarget:
        output: tuple[str, ...] = ()
        if depth >= Depth.LIVE:
            for pipe in self._pipes:
                pipe.catch_up()
                output += tuple(pipe.tail)[-10:]
        if self._hello is None or not self.alive:
            return InspectionTarget(self.rank, self.pid, self.pid, None, output, None)
        return InspectionTarget(
            self.rank, self.pid, self._hello.thread, self._hello.dump_fd, output, self._ask
        )

    async def terminate_actor(self) -> None:
        """SIGTERM to the process that hosts this rank, then wait. The caller sets the limit."""
        self._note_family()
        await self._signal_actor(signal.SIGTERM)

    async def kill_actor(self) -> tuple[int, ...]:
        """End the process that hosts this rank, and what it started. Returns it if it survives."""
        import psutil

        self._note_family()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._signal_actor(signal.SIGKILL), REAP_LIMIT)
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                if not processes.cleans_up(process.pid):
                    process.kill()
        gone = self._pidfd is None or self._gone.is_set() or not psutil.pid_exists(self.pid)
        return () if gone else (self.pid,)

    def _note_family(self) -> None:
        import psutil

        if self._pidfd is not None and not self._gone.is_set():
            with contextlib.suppress(psutil.Error):
                self._family |= set(psutil.Process(self.pid).children(recursive=True))

    async def _signal_actor(self, number: int) -> None:
        if self._pidfd is not None and not self._gone.is_set():
            with contextlib.suppress(OSError):
                pidfd_send_signal(self._pidfd, number)
                await self._gone.wait()

    def close(self) -> None:
        self.alive = False
        for channel in self.channels.values():
            channel.close()
        for pipe in self._pipes:
            pipe.close()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None
