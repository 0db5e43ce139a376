"""Watches slow steps: says who is waited for, and looks for deadlocks."""

import math
from collections.abc import Callable, Mapping

from ..diagnosis.evidence import Evidence, Verdict
from ..diagnosis.hangs import waits
from ..diagnosis.hangs.deadlock import DeadlockDetector
from ..diagnosis.hangs.explain import all_waiting, who_is_awaited
from ..model.errors import FailureKind
from ..model.text import name_ranks
from .commands import Command, Emit
from .inspections import InspectionRound, Inspector
from .members import Members
from .messages import Action, Depth
from .step_tracker import PendingStep, StepTracker

_SLOW = 0.5
#: The same for a call that will fail the group unless the other ranks raise too.
_SLOW_TO_RAISE = 0.05
_FIRST_REMINDER, _REMINDER = 2.0, 5.0
_IN_STEP = (
    "No rank of a stream goes past a yield until all have reached it, so each must yield between "
    "the same two collectives."
)


def _stranded(job: PendingStep, evidence: Mapping[int, Evidence], busy: set[int]) -> bool:
    """Whether only the ranks that are paused after an error could free the `busy` ones."""
    if not all_waiting(evidence, busy):
        return False
    awaited = waits.awaited(waits.needs(evidence), job.waiting)
    if not awaited.isdisjoint(job.errors):
        return True
    # An idle rank outside the call may get its part later, and a thread may act at any time.
    others = (seen.view for rank, seen in evidence.items() if rank not in job.errors)
    return awaited <= {*job.ranks, *busy} and all(each and not each.background for each in others)


class HangMonitor:
    def __init__(
        self,
        grace: float,
        members: Members,
        steps: StepTracker,
        inspector: Inspector,
        out: Callable[[Command], None],
        found: Callable[[float, PendingStep, Verdict], None],
    ) -> None:
        self._detector = DeadlockDetector(grace)
        self._members, self._steps, self._inspector = members, steps, inspector
        self._out, self._found = out, found
        self._asking = False
        self._next = 0.0
        #: The step being watched, and when to remind of it.
        self._watched = -1
        self._remind_at = 0.0
        #: What the launcher has said that it waits for.
        self.note = ""
        self._starting = ""

    def _oldest(self) -> PendingStep | None:
        return next(iter(self._steps.jobs.values()), None)

    def _running(self) -> dict[int, int | None]:
        current = self._steps.current
        return {rank: job.id if (job := current(rank)) else None for rank in self._members.everyone}

    def _ranks_in(self, step: int) -> list[int]:
        """Less those that are paused in an earlier call: they will come once that is decided."""
        job, paused = self._steps.jobs[step], self._steps.paused
        return [rank for rank in job.ranks if paused.get(rank, job) is job]

    def tick(self, now: float) -> None:
        job = self._oldest()
        if job is None or self._asking:
            return
        due = job.progressed + _SLOW_TO_RAISE if job.tentative else math.inf
        if now < min(due, max(job.began + _SLOW, self._next)):
            return
        if job.id != self._watched:
            self._watched = job.id
            first = _REMINDER if job.action == Action.SETUP else _FIRST_REMINDER
            self._remind_at = job.began + first
        if job.action == Action.SETUP:
            # Until there are hosts no rank is starting, and only the launcher knows what is.
            starting = f"starting {name_ranks(job.waiting)}"
            news = self._members.host_names and not self.note and starting != self._starting
            if news and now >= self._remind_at:
                self._starting = starting
                self._remind(now, job, lambda: starting)
            return
        self._asking, before = True, self._running()
        self._inspector.ask(
            now, Depth.PROBE, lambda now, round: self._probed(now, round, job, before)
        )

    def _remind(self, now: float, job: PendingStep, message: Callable[[], str]) -> None:
        if now >= self._remind_at and not job.is_call:
            self._remind_at = now + _REMINDER
            self._out(Emit("waiting", job.name, None, message()))

    def _probed(
        self, now: float, round: InspectionRound, job: PendingStep, before: dict[int, int | None]
    ) -> None:
        self._asking, self._next = False, now + (_SLOW if now - job.began < 10 else 2 * _SLOW)
        running = self._running()
        # Evidence describes a moment during the round. It fits the ledger only if nothing moved.
        if job is not self._oldest() or running != before or round.silent:
            return
        left = self._members.left
        evidence = {rank: seen for rank, seen in round.evidence.items() if rank not in left}
        self._remind(now, job, lambda: who_is_awaited(evidence, job.waiting))
        members = {id: self._ranks_in(id) for id in set(running.values()) if id is not None}
        verdict = self._detector.observe(now, evidence, running, members, left)
        busy = {rank for rank, step in running.items() if step is not None}
        went_on = job.tentative and any(all_waiting(evidence, [rank]) for rank in job.waiting)
        standing = busy <= self._detector.standing(now)
        if went_on or (job.errors and standing and _stranded(job, evidence, busy)):
            verdict = Verdict(
                FailureKind.DEADLOCK, tuple(job.errors), "ranks wait for a failed one"
            )
        elif verdict and verdict.kind == FailureKind.DEADLOCK and job.action == Action.NEXT:
            verdict = verdict._replace(hints=(_IN_STEP, *verdict.hints))
        if verdict:
            self._found(now, job, verdict)
