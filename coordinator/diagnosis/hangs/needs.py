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
    Communicator,
    Operation,
    OperationLog,
    Series,
    family,
    meeting,
    other_end,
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
    if log is None:
        return None
    if series.role != COLLECTIVE and (*series[:3], None) in log.counts:
        return None
    if (count := log.counts.get(series)) is not None:
        return count if count >= 0 else None
    return 0 if log.complete and (used.certain or used.key in log.communicators) else None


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
    if operation.op in FROM_ROOT:
        return () if rank == root else (root,)
    return used.members if operation.op in TO_ROOT and rank == root else ()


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
        if not series or not used or operation.sequence <= 0 or series.tag is None:
            return None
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
        if series.role == RECV and series.peer == ANY:
            return self._senders(rank, operation, used)
        theirs = other_end(rank, series)
        counts = {
            other: count_in(self.logs.get(other), theirs, used)
            for other in (used.members if series.role == COLLECTIVE else (series.peer,))
        }
        if series.role == SEND and (count := counts[series.peer]) is not None:
            more = count_in(self.logs[series.peer], theirs._replace(peer=ANY), used)
            counts[series.peer] = None if more is None else count + more
        behind = (r for r, n in counts.items() if n is not None and n < operation.sequence)
        return frozenset(behind), None in counts.values()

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
