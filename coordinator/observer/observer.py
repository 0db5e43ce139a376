"""The observer of one host: it keeps in touch with each rank's probe, and gathers evidence."""

import abc
import asyncio
import itertools
from collections.abc import Collection, Mapping

from ..diagnosis.evidence import Evidence, RankView
from ..diagnosis.questions import Depth, Hello, Inspect, Viewed
from ..oplog.reader import LogReader
from ..system import log
from .examine import InspectionTarget, examine


class ObservedRank(abc.ABC):
    """One rank's process. A subclass reaches its probe, and passes on what that says."""

    def __init__(self, rank: int, pid: int = 0) -> None:
        #: The pid is 0 until there is a process.
        self.rank, self.pid = rank, pid
        self.alive = bool(pid)
        #: Its probe has been asked for a view, and has not answered yet.
        self.owes_a_view = False
        self._hello: Hello | None = None
        self._log: LogReader | None = None
        self._asked: dict[int, asyncio.Future[RankView]] = {}
        self._ids = itertools.count()

    @abc.abstractmethod
    def send_to_probe(self, question: Inspect) -> None: ...

    @property
    def working_pid(self) -> int:
        """The process that does the rank's work. Under a wrapper, that is not the rank's own."""
        return self._hello.pid if self._hello and self._hello.pid and self.alive else self.pid

    def last_output(self) -> tuple[str, ...]:
        """The rank's latest lines, where its output passes through us."""
        return ()

    def hear_probe(self, message: Hello | Viewed) -> None:
        self.owes_a_view = False
        if isinstance(message, Hello):
            self._hello = message
            self._open_log(message)
        elif (future := self._asked.get(message.id)) and not future.done():
            future.set_result(message.view)

    def target(self, depth: Depth, *, spared: bool) -> InspectionTarget:
        """What an inspection needs to know of the rank at this moment."""
        output = self.last_output() if depth >= Depth.LIVE else ()
        pid = self.working_pid
        known = InspectionTarget(self.rank, pid, pid, None, output, None, self._log, spared)
        if self._hello is None or not self.alive:
            return known
        # A rank that holds the GIL would slow every look down, and its log says enough.
        ask = None if self.owes_a_view and depth == Depth.LIGHT else self._ask
        return known._replace(thread=self._hello.thread, dump_fd=self._hello.dump_fd, ask=ask)

    def close(self) -> None:
        self.alive = False
        self._close_log()

    async def _ask(self, depth: Depth) -> RankView:
        number = next(self._ids)
        self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self.owes_a_view = True
            self.send_to_probe(Inspect(number, depth))
            return await self._asked[number]
        finally:
            del self._asked[number]

    def _open_log(self, hello: Hello) -> None:
        if hello.log_fd is None:
            return
        self._close_log()  # A rank says it again in each new interpreter.
        with log.ignoring("open a rank's operation log", OSError):
            self._log = LogReader.attach(hello.pid or self.pid, hello.log_fd)

    def _close_log(self) -> None:
        if self._log:
            self._log.close()
            self._log = None


class Observer:
    def __init__(self, ranks: Mapping[int, ObservedRank]) -> None:
        """Its owner may add to `ranks` at any time."""
        self._ranks = ranks

    @property
    def pids(self) -> dict[int, int]:
        """By rank, for those that have or had a process."""
        return {rank: each.pid for rank, each in self._ranks.items() if each.pid}

    async def examine(
        self, request: Inspect, *, only: Collection[int] | None = None, spared: Collection[int] = ()
    ) -> tuple[Evidence, ...]:
        """Gathers evidence on each rank that has or had a process, or on `only` those.

        The `spared` ranks may be saving their work, so even a full inspection does them no harm.
        """
        targets = [
            each.target(request.depth, spared=rank in spared)
            for rank, each in self._ranks.items()
            if each.pid and (only is None or rank in only)
        ]
        return await examine(targets, request)
