"""With whom a rank communicated during one call. Cheap enough to be read for every call."""

import time
from collections import Counter
from collections.abc import Callable, Collection

from ..diagnosis.digests import Mark, is_compared, mark_of
from ..diagnosis.evidence import CollectiveCount, CommSummary, Route
from ..diagnosis.operations import (
    ANY,
    COLLECTIVE,
    SEND,
    Communicator,
    Completion,
    Operation,
    OperationLog,
    Series,
    tag_weight,
)
from ..oplog.counters import PoolCounter, SeriesCounter
from ..oplog.reader import LONGEST_TAIL, LogReader
from ..oplog.writer import LogWriter
from ..probe.probe import Probe
from ..probe.torch_private import unfinished_on_gpu

#: How long an operation that was not waited on may take to end.
_LAG = 0.5
#: The number of operations issued, and each counter's count, or a pool's weight, at one moment.
Counts = tuple[int, dict[SeriesCounter, int]]


class CallSummaries:
    """For a rank that does not record. It may have communicated with anyone."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._last: Counts = 0, {}

    def counts(self) -> Counts:
        return self._last

    def since(self, before: Counts, *, counted: bool) -> CommSummary | None:
        """None if nothing happened. `counted` adds what proves that ranks are in step."""
        if self._world_size == 1:
            return CommSummary(0) if counted else None
        return CommSummary((1 << self._world_size) - 1, unproven=counted)

    def marks(self) -> tuple[Mark, ...]:
        """Those of the series that have moved since this was last called."""
        return ()

    def awaits_outsiders(self, before: Counts, ranks: Collection[int]) -> bool:
        """Whether an operation since `before`, with a partner outside `ranks`, is unfinished."""
        return len(ranks) < self._world_size

    def only_steps_communicate(self) -> bool:
        """Whether no operation has ever come from another thread."""
        return self._world_size == 1


class LoggedSummaries(CallSummaries):
    def __init__(
        self, rank: int, world_size: int, log: LogWriter, completed: Callable[[], set[int]]
    ) -> None:
        super().__init__(rank, world_size)
        self._log, self._completed = log, completed
        self._masks: dict[SeriesCounter, int] = {}
        self._counts_lost = 0
        #: The operations that had been issued at the last marks.
        self._marked = 0

    def marks(self) -> tuple[Mark, ...]:
        # Another thread's operation may have been issued by then, and accepted only since.
        if self._marked == self._log.issued and self.only_steps_communicate():
            return ()
        self._marked, marks = self._log.issued, []
        for series, counter in list(self._log.counters.by_series.items()):
            count, digest, used = counter.accepted, counter.digest, counter.communicator
            if count > counter.reported and used and is_compared(series, used):
                counter.reported = count
                marks.append(mark_of(self._rank, series, used, count, digest))
        return tuple(marks)

    def counts(self) -> Counts:
        """The same object for as long as nothing happens."""
        issued, lost = self._log.issued, self._log.counts_lost
        if issued != self._last[0] or lost != self._counts_lost:
            self._counts_lost = lost
            table = self._log.counters
            counts = {each: each.issued for each in list(table.by_series.values())}
            counts |= {pool: pool.weight for pool in list(table.pools.values())}
            counts[table.uncounted] = table.uncounted.issued
            self._last = issued, counts
            if len(self._masks) > len(counts):  # It holds counters that the log has forgotten.
                self._masks.clear()
        return self._last

    def since(self, before: Counts, *, counted: bool) -> CommSummary | None:
        now = self.counts()
        if now is before and not counted:
            return None
        if not self._log.complete:
            return super().since(before, counted=counted)
        partners, earlier = 0, before[1]
        for counter, count in now[1].items():
            if count != earlier.get(counter, 0) or count < 0:
                partners |= self._mask(counter)
        if not counted:
            return CommSummary(partners)
        summary = self._counted(partners, now[1], earlier)
        return summary._replace(unproven=self._may_have_missed(before, now))

    def _may_have_missed(self, before: Counts, now: Counts) -> bool:
        """Whether there may be operations between the two that no count shows."""
        table = self._log.counters
        return (
            now[1].get(table.uncounted, 0) != before[1].get(table.uncounted, 0)
            or table.forgotten_until > before[0]
            or any(count < 0 for count in now[1].values())
        )

    def only_steps_communicate(self) -> bool:
        return self._log.sites.threads <= {self._log.main_thread}

    def _mask(self, counter: SeriesCounter) -> int:
        if (mask := self._masks.get(counter)) is None:
            series, used = counter.series, counter.communicator
            if series is None:
                return 0
            ranks = (
                used.members if used and series.role == COLLECTIVE else {self._rank, series.peer}
            )
            alone = series.role == COLLECTIVE and len(ranks) == 1
            mask = self._masks[counter] = 0 if alone else sum(1 << r for r in ranks if r != ANY)
        return mask

    def _counted(
        self, partners: int, now: dict[SeriesCounter, int], earlier: dict[SeriesCounter, int]
    ) -> CommSummary:
        collectives: dict[str, CollectiveCount] = {}
        totals: Counter[Route] = Counter()
        changes: Counter[Route] = Counter()
        for counter, count in now.items():
            series, used, change = (
                counter.series,
                counter.communicator,
                count - earlier.get(counter, 0),
            )
            if not (series and used) or count < 0:
                continue
            if series.role == COLLECTIVE:
                # If it was used in this call, every member must show as much, whoever they are.
                members = used.members if change else ()
                collectives[used.key] = CollectiveCount(
                    count if used.exact else None, change, members
                )
                continue
            # Each tag has a weight of its own, so that only a send's own receive balances it.
            weight = 1 if isinstance(counter, PoolCounter) else tag_weight(series.tag)
            sends = series.role == SEND
            route = (
                (used.key, self._rank, series.peer)
                if sends
                else (used.key, series.peer, self._rank)
            )
            totals[route] += count * (weight if sends else -weight)
            changes[route] += change * (weight if sends else -weight)
        balances = {route: (total, changes[route]) for route, total in totals.items()}
        return CommSummary(partners, collectives, balances)

    def awaits_outsiders(self, before: Counts, ranks: Collection[int]) -> bool:
        inside, reader = set(ranks), LogReader(self._log.fd)

        def involves_outsiders(series: Series, used: Communicator) -> bool:
            return not inside.issuperset(used.members if series.peer == ANY else (series.peer,))

        def is_open(log: OperationLog, entry: Operation) -> bool:
            used = log.communicator(entry)
            if not (used and entry.series) or entry.number <= before[0]:
                return False
            if not involves_outsiders(entry.series, used) or entry.outcome == Completion.DONE:
                return False
            if entry.outcome == Completion.QUEUED:
                return not used.backend.startswith("nccl") or bool(unfinished_on_gpu())
            return entry.number not in self._completed()

        def is_out_of_sight(log: OperationLog) -> bool:
            """Whether the call began more operations with outsiders than the entries show."""
            shown = Counter(each.series for each in log.recent if each.number > before[0])
            return log.issued - before[0] > LONGEST_TAIL and any(
                count - before[1].get(counter, 0) > shown[counter.series]
                and involves_outsiders(counter.series, counter.communicator)
                for counter, count in self.counts()[1].items()
                if counter.series and counter.communicator
            )

        deadline = time.monotonic() + _LAG
        while (log := reader.read(LONGEST_TAIL)) and any(is_open(log, e) for e in log.recent):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.01)
        return is_out_of_sight(log) if log else super().awaits_outsiders(before, ranks)


def summaries_of(probe: Probe) -> CallSummaries:
    if probe.recorder is None:
        return CallSummaries(probe.rank, probe.world_size)
    completed = probe.recorder.handles.completed
    return LoggedSummaries(probe.rank, probe.world_size, probe.log, completed)
