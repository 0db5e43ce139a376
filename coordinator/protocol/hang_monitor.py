"""Watches slow steps: says who is waited for, and looks for deadlocks."""

import math
from collections.abc import Callable
from functools import partial

from ..diagnosis.evidence import AllEvidence, Verdict
from ..diagnosis.hangs import waits
from ..diagnosis.hangs.deadlock import DeadlockDetector
from ..diagnosis.hangs.explain import all_waiting, who_is_awaited
from ..model.errors import FailureKind
from ..model.text import name_ranks
from .commands import Emit
from .inspections import Inspector, Round
from .messages import Action, Depth
from .step_tracker import PendingStep, StepTracker

#: The id of each rank's current step.
_Running = dict[int, int | None]
_Found = Callable[[float, PendingStep, Verdict], None]
_SLOW = 0.5
#: The same for a call that will fail the group unless the other ranks raise too.
_SLOW_TO_RAISE = 0.05
_FIRST_REMINDER, _REMINDER = 2.0, 5.0
_IN_STEP = (
    "No rank of a stream goes past a yield until all have reached it, so each must yield between "
    "the same two collectives."
)


def _needs_paused_ranks(step: PendingStep, evidence: AllEvidence, busy: set[int]) -> bool:
    """Whether only the ranks that are paused after an error could free the `busy` ones."""
    if not all_waiting(evidence, busy):
        return False
    awaited = waits.awaited(waits.needs(evidence), step.waiting)
    if not awaited.isdisjoint(step.errors):
        return True
    # An idle rank outside the call may get its part later, and a thread may act at any time.
    others = (seen.view for rank, seen in evidence.items() if rank not in step.errors)
    return awaited <= {*step.ranks, *busy} and all(each and not each.background for each in others)


class HangMonitor:
    def __init__(
        self, grace: float, steps: StepTracker, inspector: Inspector, found: _Found
    ) -> None:
        self._detector = DeadlockDetector(grace)
        self._members, self._steps, self._inspector = inspector.members, steps, inspector
        self._out, self._found = inspector.out, found
        self._asking = False
        self._next = 0.0
        #: The step being watched, and when to remind of it.
        self._watched = -1
        self._remind_at = 0.0
        #: What the launcher has said that it waits for.
        self.note = ""
        self._starting = ""

    def _running(self) -> _Running:
        current = self._steps.current
        return {r: step.id if (step := current(r)) else None for r in self._members.everyone}

    def _ranks_in(self, id: int) -> list[int]:
        """Less those that are paused in an earlier call: they will come once that is decided."""
        step, paused = self._steps.pending[id], self._steps.paused
        return [rank for rank in step.ranks if paused.get(rank, step) is step]

    def tick(self, now: float) -> None:
        step = self._steps.oldest()
        if step is None or self._asking:
            return
        due = step.progressed + _SLOW_TO_RAISE if step.tentative else math.inf
        if now < min(due, max(step.began + _SLOW, self._next)):
            return
        if step.id != self._watched:
            self._watched = step.id
            first = _REMINDER if step.action == Action.SETUP else _FIRST_REMINDER
            self._remind_at = step.began + first
        if step.action == Action.SETUP:
            # Until there are hosts no rank is starting, and only the launcher knows what is.
            starting = f"starting {name_ranks(step.waiting)}"
            news = self._members.host_names and not self.note and starting != self._starting
            if news and now >= self._remind_at:
                self._starting = starting
                self._remind(now, step, lambda: starting)
            return
        self._asking, before = True, self._running()
        self._inspector.ask(now, Depth.PROBE, partial(self._probed, step, before))

    def _remind(self, now: float, step: PendingStep, message: Callable[[], str]) -> None:
        if now >= self._remind_at and not step.is_call:
            self._remind_at = now + _REMINDER
            self._out(Emit("waiting", step.name, None, message()))

    def _probed(self, step: PendingStep, before: _Running, now: float, round: Round) -> None:
        self._asking, self._next = False, now + (_SLOW if now - step.began < 10 else 2 * _SLOW)
        running = self._running()
        # Evidence describes a moment during the round. It fits the steps only if nothing moved.
        if step is not self._steps.oldest() or running != before or round.silent:
            return
        left = self._members.left
        evidence = {rank: seen for rank, seen in round.evidence.items() if rank not in left}
        self._remind(now, step, lambda: who_is_awaited(evidence, step.waiting))
        members = {id: self._ranks_in(id) for id in set(running.values()) if id is not None}
        verdict = self._detector.observe(now, evidence, running, members, left)
        busy = {rank for rank, id in running.items() if id is not None}
        went_on = step.tentative and any(all_waiting(evidence, [rank]) for rank in step.waiting)
        standing = busy <= self._detector.standing(now)
        if went_on or (step.errors and standing and _needs_paused_ranks(step, evidence, busy)):
            summary = "ranks wait for a failed one"
            verdict = Verdict(FailureKind.DEADLOCK, tuple(step.errors), summary)
        elif verdict and verdict.kind == FailureKind.DEADLOCK and step.action == Action.NEXT:
            verdict = verdict._replace(hints=(_IN_STEP, *verdict.hints))
        if verdict:
            self._found(now, step, verdict)
