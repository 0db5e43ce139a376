"""An agent's handle on one rank: its process, channels and output. A class for each `Location`."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from ..diagnosis.evidence import Evidence, Failed
from ..diagnosis.questions import Hello, Inspect, Viewed
from ..observer.observer import ObservedRank
from ..protocol.messages import REAP_LIMIT, Debugging, Deferred, FlushOutput, Forward, Location
from ..system import log, processes, procfs
from ..system.syscalls import pidfd_open, pidfd_send_signal
from ..wire.channel import Channel
from .children import Children
from .output import OutputPipe
from .uplink import DONE_STEP, Uplink

if TYPE_CHECKING:
    import psutil


class RankListener(Protocol):
    def rank_failed(self, failed: Failed) -> None: ...

    def rank_exited(self, handle: "RankHandle") -> None: ...


class RankHandle(ObservedRank):
    stop_is_a_fault = True
    #: Whether an abort ends its process.
    may_be_signalled = False

    def __init__(
        self, rank: int, uplink: Uplink, children: Children, listener: RankListener
    ) -> None:
        super().__init__(rank)
        #: The variables that the process has before the rank applies those of its `Identity`.
        self.initial_env: Mapping[str, str] = {}
        self.ended = asyncio.Event()
        #: Once it has ended. Negative for a signal; None where it is unknown.
        self.status: int | None = None
        self.last_seen: Evidence | None = None
        #: The id of the latest step that it has ended well.
        self.last_done: int | None = None
        self.channels: dict[str, Channel] = {}
        self._uplink, self._children, self._listener = uplink, children, listener
        self._pipes: list[OutputPipe] = []
        #: Resident bytes at the last look. Once the process is dead nothing can tell.
        self.memory = 0
        #: None until it has first been at a debugger's prompt.
        self.at_prompt: bool | None = None
        self._loop = asyncio.get_running_loop()

    def adopt(self, name: str, channel: Channel, pid: int) -> None:
        """A process has dialled in, saying that it is this rank."""
        channel.close()

    def send_signal(self, number: int) -> None:
        """To its process alone, if `may_be_signalled`."""

    def catches(self, number: int) -> bool:
        """Whether it has a handler for the signal."""
        return procfs.catches(self.working_pid, number)

    def ask_to_stop(self, number: int) -> None:
        """Sends the signal that begins its grace."""
        self.send_signal(number)

    async def kill(self) -> tuple[int, ...]:
        """After a failure, what the sweep of our children does not cover. Returns survivors."""
        return ()

    def exited(self, status: int | None) -> None:
        if self.alive:
            self.alive, self.status = False, status
            self.catch_up()
            self.ended.set()
            self._listener.rank_exited(self)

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
            self.last_done = message[DONE_STEP]
            self._uplink.done(message)
        elif isinstance(message, Deferred):
            self._uplink.send_soon(message)
        elif isinstance(message, Hello | Viewed):
            self.hear_probe(message)
        elif isinstance(message, FlushOutput):
            for pipe in self._pipes:
                pipe.catch_up()
            self._uplink.after_output(message)
        elif isinstance(message, Failed):
            if message.step is not None:
                self._uplink.settle(message.step)
            self._listener.rank_failed(message)
        else:
            if isinstance(message, Debugging):
                self.at_prompt = message.at_prompt
            self._uplink.send(message)

    def send_to_probe(self, question: Inspect) -> None:
        self.channels["side"].send(question)

    def last_output(self) -> tuple[str, ...]:
        return tuple(line for pipe in self._pipes for line in pipe.last_lines(10))

    def is_stopped(self) -> bool:
        """By a signal, where that is a fault. The same look notes its memory."""
        stats = procfs.stats(self.working_pid)
        self.memory = stats.memory or self.memory
        return stats.state == "T" and self.stop_is_a_fault

    def close(self) -> None:
        super().close()
        for channel in self.channels.values():
            channel.close()
        for pipe in self._pipes:
            pipe.close()


class ChildRank(RankHandle):
    """A process of ours."""

    may_be_signalled = True

    def open_descriptors(self, closing: contextlib.ExitStack) -> list[int]:
        """The process's four descriptors. `closing` closes our copies of them."""
        fds = []
        for stream in ("stdout", "stderr"):
            read_end, write_end = os.pipe()
            closing.callback(os.close, write_end)
            self._pipes.append(
                OutputPipe(read_end, partial(self._uplink.output, self.rank, stream))
            )
            self._pipes[-1].is_congested = self._uplink.is_congested
            fds.append(write_end)
        for name in ("steps", "side"):
            ours, theirs = socket.socketpair()
            fds.append(closing.enter_context(theirs).fileno())
            # A closed socket is no death notice: a grandchild may hold it open, or close it.
            self.channels[name] = Channel(ours, self._heard, lambda: None)
        return fds

    def send_signal(self, number: int) -> None:
        runs_a_command = self._hello and self._hello.pid
        if runs_a_command:  # It knows which of the command's processes the signal is for.
            self.channels["side"].send(Forward(number))
        if not runs_a_command or number == signal.SIGCONT:
            self._children.signal(self.pid, number)

    def ask_to_stop(self, number: int) -> None:
        # A debugger would take SIGINT for a wish to clear its line.
        self.send_signal(signal.SIGTERM if self.at_prompt and number == signal.SIGINT else number)


class AttachedRank(RankHandle):
    """A rank in someone else's process, which dials in and is never killed."""

    _pidfd: int | None = None

    def adopt(self, name: str, channel: Channel, pid: int) -> None:
        if name in self.channels:
            channel.close()
            return
        self.channels[name] = channel
        channel.on_message = self._heard
        channel.on_close = self._hung_up
        if not self.pid:
            self.pid, self.alive, self._gone = pid, True, asyncio.Event()
            with contextlib.suppress(ProcessLookupError):  # Then its channels close too.
                self._pidfd = pidfd_open(pid)
                self._loop.add_reader(self._pidfd, self._host_died, self._pidfd)

    def _hung_up(self) -> None:
        self._loop.call_later(1, self.exited, None)  # If it has died, the pidfd knows more.

    def _host_died(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        self._gone.set()
        self.exited(processes.foreign_status(self.pid, pidfd))

    def close(self) -> None:
        super().close()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None


class CallerRank(AttachedRank):
    stop_is_a_fault = False  # A stopped caller is no fault, even when it is a rank.


class ActorRank(AttachedRank):
    """In an actor that an abort kills."""

    may_be_signalled = True
    #: What the actor has started, noted while that can still be seen.
    _descendants: "frozenset[psutil.Process]" = frozenset()

    def send_signal(self, number: int) -> None:
        if self._is_running:
            with log.ignoring("signal an actor", OSError):
                assert self._pidfd is not None
                pidfd_send_signal(self._pidfd, number)

    def ask_to_stop(self, number: int) -> None:
        self._note_descendants()
        self.send_signal(number)

    async def kill(self) -> tuple[int, ...]:
        """The actor's process, and what it started."""
        import psutil

        self._note_descendants()
        if self._is_running:
            self.send_signal(signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # It is then reported as a survivor.
                await asyncio.wait_for(self._gone.wait(), REAP_LIMIT)
        for process in self._descendants:
            with log.ignoring("kill a process of an actor's", psutil.Error):
                if not processes.cleans_up(process.pid):
                    process.kill()
        return (self.pid,) if self._is_running and psutil.pid_exists(self.pid) else ()

    @property
    def _is_running(self) -> bool:
        """The process, which outlives its rank if that has only hung up."""
        return self._pidfd is not None and not self._gone.is_set()

    def _note_descendants(self) -> None:
        import psutil

        if self._is_running:
            with log.ignoring("list an actor's processes", psutil.Error):
                self._descendants |= set(psutil.Process(self.pid).children(recursive=True))


def handle_class(location: Location, *, kill_actors: bool) -> type[RankHandle]:
    actor = ActorRank if kill_actors else AttachedRank
    return {Location.PROCESS: ChildRank, Location.CALLER: CallerRank}.get(location, actor)
