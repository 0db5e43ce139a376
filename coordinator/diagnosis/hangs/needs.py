"""Whom an operation still needs, from the counts in the other ranks' logs.

Every doubt is settled toward "it can end": a rank is absent only if its own log shows it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ..operations import (
    ANY,
    COLLECTIVE,
    CREATION,
    ENGINE,
    FROM_ROOT,
    RECV,
    SEND,
    STORE,
    SYMMETRIC,
    TO_ROOT,
    WEIGHT_MODULUS,
    Communicator,
    Operation,
    OperationLog,
    Series,
    TagPool,
    family,
    meeting,
    other_end,
    pool_of,
    tag_weight,
)

Logs = Mapping[int, OperationLog]
_NOBODY: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Need:
    """What ends a wait. Ranks that wait for the same share one, which keeps the work linear."""

    #: The ranks that have not issued their part. Empty when all have, and it is under way.
    absent: frozenset[int] = _NOBODY
    #: Those that have, but behind a queued operation that can't run yet.
    late: frozenset[int] = _NOBODY
    #: One of them may be enough, as for a receive from any source.
    any_one: bool = False
    #: Somebody else may end it, or the counts may be out of line.
    doubtful: bool = False
    #: Their part would be queued behind whatever they have queued already.
    queued: bool = False
    #: How many ranks take part in the operation.
    size: int = 2

    @property
    def awaited(self) -> frozenset[int]:
        return self.absent | self.late if self.late else self.absent


def count_in(log: OperationLog | None, series: Series, used: Communicator) -> int | None:
    """How many operations of `series` a member has issued. None where its log does not say."""
    if log is None or log.is_pooled(series):
        return None
    if (count := log.counts.get(series)) is not None:
        return count if count >= 0 else None
    if not log.complete:
        return None
    # A rank that has been through the making of a group keeps nobody waiting there.
    may_be_forgotten = log.forgetful and used.backend not in (CREATION, ENGINE)
    return 0 if used.key in log.communicators or (used.certain and not may_be_forgotten) else None


def _pool_totals(log: OperationLog, series: Series, left_out: Collection[int]) -> TagPool:
    """All transfers whose tags fall into the pool of `series`, also those with their own count."""
    pool = pool_of(series)
    issued, weight = log.pools.get(pool, TagPool(0, 0))
    for each, count in log.counts.items():
        if each[:3] == pool[:3] and pool_of(each) == pool and each.tag not in left_out:
            issued, weight = issued + count, weight + count * tag_weight(each.tag)
    return TagPool(issued, weight)


def _is_unanswered(log: OperationLog, operation: Operation, rank: int, other: OperationLog) -> bool:
    """Whether the other end surely lacks its part of a transfer that either end has pooled.

    If the two ends' weights differ by exactly n times this tag's, then every other tag of the pool
    is matched, and the last n transfers with this one are not.
    """
    ours = operation.series
    assert ours
    theirs = other_end(rank, ours)
    counted_by_both = {
        each.tag
        for each in log.counts
        if each[:3] == ours[:3] and theirs._replace(tag=each.tag) in other.counts
    }
    own = _pool_totals(log, ours, counted_by_both)
    answered = _pool_totals(other, theirs, counted_by_both)
    excess = own.issued - answered.issued
    if (own.weight - answered.weight - excess * tag_weight(ours.tag)) % WEIGHT_MODULUS:
        return not answered.issued
    last = log.pools[pool_of(ours)].issued if log.is_pooled(ours) else log.counts[ours]
    return last - operation.sequence < excess


def needs_all(operation: Operation) -> bool:
    """Whether nobody gets through this collective before every member has entered it."""
    kind = family(operation.op)
    even = kind == "all_to_all" and operation.nbytes > 0
    return even or (kind in SYMMETRIC and operation.nbytes != 0)


def required(rank: int, operation: Operation, used: Communicator) -> Collection[int]:
    """The ranks without which this one surely does not get through. It may need more."""
    assert operation.series
    role, peer = operation.series.role, operation.series.peer
    if role != COLLECTIVE:
        # A device may buffer a send.
        return (peer,) if peer != ANY and (role == RECV or used.blocking) else ()
    # An engine's block promises as much. Where it blocks, its own wait shows whether it can end.
    if needs_all(operation) or (used.backend == ENGINE and not used.blocking):
        return used.members
    if not 0 <= operation.root < len(used.members) or operation.nbytes == 0:
        return ()
    root = used.members[operation.root]
    if family(operation.op) in FROM_ROOT:
        return () if rank == root else (root,)
    return used.members if family(operation.op) in TO_ROOT and rank == root else ()


def is_definite(need: Need, used: Communicator | None) -> bool:
    """Whether it rests on nothing but the meaning of the operation."""
    return not need.any_one and used is not None and used.backend not in (ENGINE, CREATION)


class Matcher:
    """Matches operations across ranks."""

    def __init__(self, logs: Logs, ranks: Iterable[int]) -> None:
        self.logs = logs
        #: By meeting. The simulation of queues fills it in, before any need is asked for.
        self.late: dict[object, set[int]] = {}
        self._absent: dict[object, tuple[frozenset[int], bool]] = {}
        self._needs: dict[object, Need] = {}
        everyone = frozenset(ranks)
        self.store = Need(everyone, any_one=True, size=len(everyone))

    def absent(self, rank: int, operation: Operation) -> tuple[frozenset[int], bool]:
        """Who has not issued its part, and whether there are members of which that is unknown."""
        key = meeting(rank, operation), operation.series and operation.series.role
        if (found := self._absent.get(key)) is None:
            found = self._absent[key] = self._find_absent(rank, operation)
        return found

    def need(self, rank: int, operation: Operation) -> Need | None:
        """None where the other side is unknown, or outside the group."""
        series, used = operation.series, self.logs[rank].communicator(operation)
        if series and series.role == STORE:
            return self.store
        if not series or not used or operation.sequence <= 0:
            return None
        if self.logs[rank].is_pooled(series) and not used.blocking:
            return None  # Its number is not that of its other end, which queues are matched by.
        among, place = required(rank, operation, used), meeting(rank, operation)
        key = place, series.role, among if len(among) < len(used.members) else None
        if (need := self._needs.get(key)) is None:
            need = self._needs[key] = self._make(rank, operation, used, among, place)
        return need

    def _make(
        self,
        rank: int,
        operation: Operation,
        used: Communicator,
        among: Collection[int],
        at: object,
    ) -> Need:
        assert operation.series
        absent, unknown = self.absent(rank, operation)
        late = frozenset(self.late.get(at, ()))
        transfer = operation.series.role != COLLECTIVE and operation.series.peer != ANY
        size, doubtful, queued = (
            2 if transfer else len(used.members),
            not used.exact,
            not used.blocking,
        )
        surely = absent.intersection(among), late.intersection(among)
        if any(surely):
            return Need(*surely, False, doubtful, queued, size)
        return Need(absent, late - {rank}, True, doubtful or unknown, queued, size)

    def _find_absent(self, rank: int, operation: Operation) -> tuple[frozenset[int], bool]:
        series, used = operation.series, self.logs[rank].communicator(operation)
        assert series
        assert used
        other = self.logs.get(series.peer)
        if self.logs[rank].is_pooled(series) or (
            other and other.is_pooled(other_end(rank, series))
        ):
            return self._absent_from_a_pool(rank, operation, used)
        if series.role == RECV and series.peer == ANY:
            return self._senders(rank, operation, used)
        theirs = other_end(rank, series)
        counts = {
            member: count_in(self.logs.get(member), theirs, used)
            for member in (used.members if series.role == COLLECTIVE else (series.peer,))
        }
        if series.role == SEND and (count := counts[series.peer]) is not None:
            more = count_in(self.logs[series.peer], theirs._replace(peer=ANY), used)
            counts[series.peer] = None if more is None else count + more
        behind = (r for r, n in counts.items() if n is not None and n < operation.sequence)
        return frozenset(behind), None in counts.values()

    def _absent_from_a_pool(
        self, rank: int, operation: Operation, used: Communicator
    ) -> tuple[frozenset[int], bool]:
        series = operation.series
        assert series
        other, theirs = self.logs.get(series.peer), other_end(rank, series)
        if other is None or count_in(other, Series(used.key), used) is None:
            return _NOBODY, True
        if series.role == SEND and count_in(other, theirs._replace(peer=ANY), used) != 0:
            return _NOBODY, True
        if _is_unanswered(self.logs[rank], operation, rank, other):
            return frozenset({series.peer}), False
        return _NOBODY, True

    def _senders(
        self, rank: int, operation: Operation, used: Communicator
    ) -> tuple[frozenset[int], bool]:
        """For a receive from anyone: everyone, unless there are messages to spare."""
        assert operation.series
        sends, spare, unknown = other_end(rank, operation.series), 0, False
        others = frozenset(used.members) - {rank}
        for other in others:
            sent = count_in(self.logs.get(other), sends, used)
            taken = count_in(self.logs[rank], operation.series._replace(peer=other), used)
            unknown |= sent is None or taken is None
            spare += max((sent or 0) - (taken or 0), 0)
        return (others if spare < operation.sequence else _NOBODY), unknown
