"""An observer's process: it admits the host's ranks, has a role in the job, and goes with them."""

import asyncio
import contextlib
import gc
import itertools
import os
import resource
import socket
from typing import Any, NoReturn

from ...diagnosis.evidence import Evidence
from ...diagnosis.questions import Inspect
from ...system import log, processes
from ...system.executors import call_soon, on_loop_error
from ...system.syscalls import is_same_user
from ...wire.acceptor import Acceptor
from ..messages import Admitted, EndJob, JobMember, JobState, Remark, SaveReport
from .output import JobOutput
from .queries import serve_live_view
from .ranks import ForeignRank, examine_ranks, receive_descriptors
from .role import ObserverRole

#: For the rank that has started this process to introduce itself.
_FIRST_RANK_LIMIT = 10.0
#: For a report to be written before its job is ended, and before this process goes.
_OUTPUT_LIMIT = 2.0
_MOST_ARRIVING = 1024
#: A large job's evidence is millions of tuples, and the usual collections would double its cost.
OBJECTS_PER_COLLECTION = 200_000


class WatchedHost:
    """This host's part of one job."""

    #: These two exist once the first rank has arrived.
    _output: JobOutput
    _role: ObserverRole

    def __init__(self, listener: socket.socket) -> None:
        self.name = os.urandom(8).hex()
        self.ranks: list[ForeignRank] = []
        self.remarks: list[Remark] = []
        self.job = JobState(self.name[:8])
        #: Set once no rank is running here any more.
        self.is_empty = asyncio.Event()
        self._has_begun = asyncio.Event()
        self._serials = itertools.count()
        self._loop = asyncio.get_running_loop()
        self._endings: list[asyncio.Task[None]] = []
        self._live_view: asyncio.Task[None] | None = None
        self._acceptor: Acceptor | None = Acceptor(
            listener, _MOST_ARRIVING, self._receive, lambda sock: None
        )

    @property
    def members(self) -> list[JobMember]:
        return [rank.member for rank in self.ranks]

    async def run(self) -> None:
        await asyncio.wait_for(self._has_begun.wait(), _FIRST_RANK_LIMIT)
        self._list_the_job()
        await self._role.run()
        await self._output_written()

    def say(self, text: str) -> None:
        self._output.say(text)

    async def examine(self, request: Inspect) -> tuple[Evidence, ...]:
        return await examine_ranks(self.ranks, request)

    def hear_judge(self, message: object) -> None:
        if isinstance(message, JobState):
            earlier, self.job = self.job, message
            if message.group != earlier.group:
                self._list_the_job()
            if message.complete_as:
                self._admit_no_more()
                for rank in self.ranks:
                    if (
                        rank.is_running
                        and (rank.member.size, rank.member.turn) != message.complete_as
                    ):
                        rank.send_away()
        elif isinstance(message, SaveReport):
            self._output.save(message.json, lambda why: call_soon(self._loop, self.say, why))
        elif isinstance(message, EndJob) and any(rank.may_be_ended for rank in self.ranks):
            self._endings.append(asyncio.create_task(self._end_ranks(frozenset(message.stuck))))

    def admits(self, rank: ForeignRank) -> bool:
        if self._acceptor is None:
            return False
        if not self.ranks:
            self._output = JobOutput(rank.arrival.settings, self._stderr)
            self._role = ObserverRole(self, rank.arrival)
            log.write = self.say
            self._has_begun.set()
        self.ranks.append(rank)
        self.changed(rank)
        return True

    def changed(self, rank: ForeignRank) -> None:
        running = [each for each in self.ranks if each.is_running]
        if running:
            for each in self.ranks:  # Whoever reads an ended rank's stderr waits for its end.
                if not each.is_running:
                    each.let_go_of_stderr()
        else:
            self.is_empty.set()
            self._admit_no_more()
        self._tell_ranks()
        self._role.tell_judge(rank.member)

    def remarked(self, remark: Remark) -> None:
        self.remarks.append(remark)
        self._role.tell_judge(remark)

    async def _receive(self, sock: socket.socket) -> None:
        if not is_same_user(sock):
            raise PermissionError("that is another user's process")
        descriptors = await receive_descriptors(sock)
        ForeignRank((self.name, next(self._serials)), sock, descriptors, self)

    def _admit_no_more(self) -> None:
        """Frees the socket's name for the observer of the job's next attempt, or next group."""
        if self._acceptor:
            self._acceptor.close()
            self._acceptor = None

    def _list_the_job(self) -> None:
        if self._live_view:
            self._live_view.cancel()
        self._live_view = serve_live_view(self, self._role.answer)

    def _tell_ranks(self) -> None:
        running = sorted((each for each in self.ranks if each.is_running), key=lambda r: r.rank)
        for rank in running:
            rank.tell(Admitted(speaks=rank is running[0]))

    def _stderr(self) -> int | None:
        in_order = sorted(self.ranks, key=lambda rank: rank.rank)
        return next((rank.stderr for rank in in_order if rank.stderr is not None), None)

    async def _end_ranks(self, stuck: frozenset[int]) -> None:
        await self._output_written()
        await asyncio.gather(*(each.end_process(each.rank in stuck) for each in self.ranks))

    async def _output_written(self) -> None:
        await asyncio.wait(map(asyncio.wrap_future, self._output.written()), timeout=_OUTPUT_LIMIT)


def observe(listener: int) -> NoReturn:
    """Its signals are blocked from the start, since schedulers send theirs to all of a job."""
    processes.set_name("coord-observer")
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # The judge has a connection for each host.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main() -> None:
        on_loop_error(asyncio.get_running_loop(), _give_up)
        await WatchedHost(socket.socket(fileno=listener)).run()
        os._exit(0)

    try:
        asyncio.run(main())
    except BaseException as error:
        _give_up(error)
    os._exit(1)


def _give_up(error: Any) -> None:
    """An observer that has met a bug of its own must judge no more. A rank then tells the user."""
    log.debug("the observer has failed", error=error)
    os._exit(1)
