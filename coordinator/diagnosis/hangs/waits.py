"""Who waits for whom, at one moment."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .. import stacks
from ..evidence import AllEvidence, Evidence
from ..operations import (
    COLLECTIVE,
    CREATION,
    CUSTOM,
    UNKNOWN_WAIT,
    Communicator,
    Completion,
    Operation,
    OperationLog,
)
from . import queues
from .needs import Matcher, Need


class Wait(NamedTuple):
    operation: Operation
    #: None where the other side is unknown.
    need: Need | None
    used: Communicator | None

    @property
    def can_be_judged(self) -> bool:
        """Whether nothing but the ranks that it needs can end it."""
        return self.need is not None and not self.need.doubtful and not self.operation.limit


def main_wait(log: OperationLog) -> Operation | None:
    """The innermost, unless that is only how a group is made or our own all-reduce works."""
    for wait in log.waits[:-1]:
        if (used := log.communicator(wait)) and used.backend in (CUSTOM, CREATION):
            return wait
    return log.waits[-1] if log.waits else None


def _is_alive(seen: Evidence) -> bool:
    """A stopped rank waits for nobody."""
    return not (seen.is_halted or seen.is_gone)


class Waits:
    def __init__(self, evidence: AllEvidence, failed: Collection[int] = ()) -> None:
        """The `failed` ranks count as still in the wait that raised, or that they died in."""
        self.evidence = evidence
        logs = {rank: seen.log for rank, seen in evidence.items() if seen.log}
        self.matcher = Matcher(logs, evidence)
        queued, self.confined = queues.play(self.matcher)
        #: What the thread that runs steps is blocked in.
        self.blocked: dict[int, Wait] = {}
        #: Where its device's queues stand. Those in `confined` have no queue that can move.
        self.bound = {
            rank: [self._wait(rank, entry) for entry in entries]
            for rank, entries in queued.items()
            if _is_alive(evidence[rank])
        }
        #: What another thread is blocked in, while the step only sleeps until it is woken. That
        #: proves something only of a rank that `is_parked`.
        self.through: dict[int, Wait] = {}
        for rank, log in logs.items():
            seen, wait = evidence[rank], main_wait(log)
            if (rank in failed and (wait := log.failed or wait)) or (wait and _is_alive(seen)):
                self.blocked[rank] = self._wait(rank, wait)
            elif log.other_waits and _only_sleeps(seen):
                known = (each for each in log.other_waits if log.communicator(each))
                if other := next(known, None):
                    self.through[rank] = self._wait(rank, other)

    def _wait(self, rank: int, operation: Operation) -> Wait:
        used = self.matcher.logs[rank].communicator(operation)
        return Wait(operation, self.matcher.need(rank, operation), used)

    def of_threads(self, rank: int) -> list[Wait]:
        """What its other threads are blocked in."""
        log = self.matcher.logs.get(rank)
        return [self._wait(rank, each) for each in (log.other_waits if log else ())]

    def of(self, rank: int) -> Wait | None:
        """The wait that best says why this rank does not go on."""
        bound = self.bound.get(rank)
        return bound[0] if bound else self.blocked.get(rank) or self.through.get(rank)

    def name(self, rank: int) -> str | None:
        """What the rank waits in for others, also where that is no entry of its log."""
        seen = self.evidence.get(rank)
        if rank in self.blocked or rank in self.bound:
            return (self.blocked.get(rank) or self.bound[rank][0]).operation.op
        if seen is None or not _is_alive(seen):
            return None
        on_gpu = seen.view and seen.view.on_gpu and not seen.view.is_idle
        return stacks.own_wait(seen.stack) or (UNKNOWN_WAIT if on_gpu else None)

    def all_waiting(self, ranks: Iterable[int]) -> bool:
        """Whether each is blocked in a collective, a transfer or a rendezvous."""
        return all(self.name(rank) not in (None, stacks.REPLY) for rank in ranks)

    def suspects(self, need: Need) -> frozenset[int]:
        """Whom it waits for. A key is unlikely to come from a rank that waits for one itself."""
        if need is not self.matcher.store:
            return need.awaited
        return need.absent - {rank for rank, wait in self.blocked.items() if wait.need is need}

    def awaited(self, starts: Iterable[int]) -> set[int]:
        """Everyone that `starts` wait for, directly or through others."""
        found: set[int] = set()
        followed: set[Need] = set()
        edge = set(starts)
        while edge:
            needs = {wait.need for wait in map(self.of, edge) if wait and wait.need} - followed
            followed |= needs
            edge = set().union(*map(self.suspects, needs)) - found
            found |= edge
        return found

    def gone_for_good(self, waiting: Iterable[int]) -> set[int]:
        """The ranks that have destroyed a group in which one of `waiting` waits for them."""
        logs = self.matcher.logs
        distinct = {wait.need: wait.used for wait in map(self.of, waiting) if wait}
        return {
            rank
            for need, used in distinct.items()
            if need and used
            for rank in need.absent
            if rank in logs and used.key in logs[rank].destroyed
        }

    def in_flight(self, rank: int) -> list[Need]:
        """What its collectives need that have not ended, and so may yet run a callback."""
        log = self.matcher.logs.get(rank)
        needs = (
            self.matcher.need(rank, entry)
            for entry in (log.recent if log else ())
            if entry.outcome == Completion.PENDING
            and entry.series
            and entry.series.role == COLLECTIVE
        )
        return [need for need in needs if need and (need.absent or need.late)]

    def slow_gpus(self) -> set[int]:
        """Ranks whose GPU has not reached their first unfinished collective, as another's has."""
        views = ((rank, seen.view) for rank, seen in self.evidence.items())
        firsts = {rank: view.on_gpu for rank, view in views if view and view.on_gpu}
        reached = {entry[:2] for entry in firsts.values() if entry.started}
        return {rank for rank, each in firsts.items() if not each.started and each[:2] in reached}


def _only_sleeps(seen: Evidence) -> bool:
    view = seen.view
    if view is None or view.is_idle or not _is_alive(seen):
        return False
    return view.deferred or stacks.sleeps_until_woken(seen.stack)
