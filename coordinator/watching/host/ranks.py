"""The job's ranks on this host: they arrive, are looked at, and end."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Collection
from typing import Protocol

from ...diagnosis.evidence import Evidence
from ...diagnosis.operations import Operation
from ...diagnosis.questions import Depth, Hello, Inspect, Viewed
from ...observer.examine import examine, exit_notes
from ...observer.observer import ObservedRank
from ...oplog.reader import LogReader
from ...system import procfs
from ...system.cgroup import oom_kills
from ...system.executors import until_readable
from ...system.processes import foreign_status
from ...system.syscalls import peer_of, pidfd_send_signal
from ...wire.channel import Channel
from ..messages import Admitted, Arrival, Goodbye, JobMember, MovedOn, Presence, Remark, TurnedAway

#: From SIGTERM to SIGKILL, as under `coordinator run`; and for a rank that can run no handler.
_GRACE, _STUCK_GRACE = 30.0, 1.0
#: The entries of its log that are kept of a rank that has ended.
_FINAL_TAIL = 64


class RankOwner(Protocol):
    """Whoever owns the ranks."""

    def admits(self, rank: "ForeignRank") -> bool: ...
    def changed(self, rank: "ForeignRank") -> None: ...
    def remarked(self, remark: Remark) -> None: ...


class ForeignRank(ObservedRank):
    """A rank that somebody else has started. It owns the socket and the descriptors."""

    arrival: Arrival
    member: JobMember

    def __init__(
        self, key: tuple[str, int], sock: socket.socket, descriptors: list[int], owner: RankOwner
    ) -> None:
        super().__init__(-1, peer_of(sock)[0])
        log, self._pidfd, stderr = descriptors
        #: None once it has been let go.
        self.stderr: int | None = stderr
        self._log, self._key, self._owner = LogReader(log), key, owner
        self._oom_kills = oom_kills()
        self._loop = asyncio.get_running_loop()
        self._admitted: Admitted | None = None
        self._is_told_to_end = False
        self._ending: asyncio.Task[None] | None = None
        self._channel = Channel(sock, self._hear, self._hung_up)
        self._loop.add_reader(self._pidfd, self._exited)

    @property
    def is_running(self) -> bool:
        return self.rank >= 0 and self.member.presence == Presence.RUNNING

    @property
    def may_be_ended(self) -> bool:
        """Whether its own user has asked for `kill`, and it has not been told to end yet."""
        return self.is_running and self.arrival.settings.kill and not self._is_told_to_end

    def send_to_probe(self, question: Inspect) -> None:
        self._channel.send(question)

    def tell(self, admitted: Admitted) -> None:
        if self.alive and admitted != self._admitted:
            self._admitted = admitted
            self._channel.send(admitted)

    def send_away(self) -> None:
        self._channel.send(TurnedAway())
        self._end(Presence.UNSEEN, None)

    def let_go_of_stderr(self) -> None:
        if self.stderr is not None:
            os.close(self.stderr)
            self.stderr = None

    async def end_process(self, is_stuck: bool) -> None:
        """Gives it its grace to save its work, unless it stays in a wait that can never end."""
        if not self.may_be_ended:
            return
        self._is_told_to_end, before = True, self._waits()
        self._signal(signal.SIGTERM, signal.SIGCONT)
        await asyncio.sleep(_STUCK_GRACE)
        if not (is_stuck and before and self._waits() == before):
            await asyncio.sleep(_GRACE - _STUCK_GRACE)
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._let_go_of_the_process()
        super().close()

    def _let_go_of_the_process(self) -> None:
        if self._pidfd >= 0:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = -1
        self._channel.close()

    def _waits(self) -> tuple[Operation, ...]:
        log = self._log.read(0) if self._log else None
        return log.waits if log else ()

    def _signal(self, *numbers: int) -> None:
        for number in numbers if self._pidfd >= 0 else ():
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                pidfd_send_signal(self._pidfd, number)

    def _open_log(self, hello: Hello) -> None:
        """The rank has handed its log over, which works even if it is dead by now."""

    def _hear(self, message: object) -> None:
        if isinstance(message, Arrival):
            self.arrival, self.rank = message, message.rank
            (observer, serial), host = self._key, socket.gethostname()
            member = JobMember(observer, serial, host, self.pid, message.rank, message.size)
            self.member = member._replace(is_first=message.is_first, turn=message.turn)
            self.alive = True
            if not self._owner.admits(self):
                self._turn_away()
        elif isinstance(message, Hello | Viewed):
            self.hear_probe(message)
        elif isinstance(message, Remark):
            self._owner.remarked(message)
        elif isinstance(message, Goodbye):
            self._update(self.member._replace(goodbye=message))
        elif isinstance(message, MovedOn):
            self._end(Presence.MOVED_ON, 0)

    def _turn_away(self) -> None:
        self.rank = -1
        self.let_go_of_stderr()
        self.close()

    def _hung_up(self) -> None:
        """A process that exits has lost its command line by now, and its pidfd will tell the rest.

        Any other has replaced its program, or has closed descriptors that were not its own.
        """
        if self.rank < 0:
            self._turn_away()
        elif procfs.command_of(self.pid):
            self._end(Presence.UNSEEN, None)

    def _exited(self) -> None:
        status = foreign_status(self.pid, self._pidfd)
        self._loop.remove_reader(self._pidfd)
        self._channel.poll()  # Its last words, or even its first.
        if self.rank < 0:
            self._turn_away()
        else:
            self._end(Presence.ENDED, status)

    def _end(self, presence: Presence, status: int | None) -> None:
        self.alive = False
        self._ending = self._ending or asyncio.create_task(self._look_last(presence, status))

    async def _look_last(self, presence: Presence, status: int | None) -> None:
        final: Evidence | None = None
        if presence != Presence.UNSEEN:
            # No process has the pid 0, and so nothing is read of one that has taken the rank's.
            target = self.target(Depth.PROCFS, spared=True)._replace(pid=0, thread=None)
            (final,) = await examine([target], Inspect(0, Depth.PROCFS, tail=_FINAL_TAIL))
        notes = exit_notes(status, self._oom_kills) if final else ()
        if final:  # Its log is still to be compared with the others'.
            self._let_go_of_the_process()
        else:
            self.close()
        self._update(
            self.member._replace(presence=presence, status=status, notes=notes, final=final)
        )

    def _update(self, member: JobMember) -> None:
        self.member = member
        self._owner.changed(self)


async def receive_descriptors(sock: socket.socket) -> list[int]:
    """Those that a rank sends first: its log, its pidfd and its stderr."""
    await until_readable(sock)
    _, descriptors, _, _ = socket.recv_fds(sock, 1, 3)
    if len(descriptors) < 3:
        raise ConnectionError("that was no rank")
    return descriptors


async def examine_ranks(ranks: Collection[ForeignRank], request: Inspect) -> tuple[Evidence, ...]:
    """Of two processes with one number, the first counts. No rank is ever sent a signal for it."""
    by_number = {each.rank: each for each in reversed(list(ranks)) if each.alive}
    if request.depth == Depth.DIGESTS:
        by_number = {each.rank: each for each in ranks if each.rank >= 0} | by_number
    targets = [each.target(request.depth, spared=True) for each in by_number.values()]
    return await examine(targets, request)
