"""Watches slow steps: says who is waited for, and looks for deadlocks."""

import math
from collections.abc import Callable
from functools import partial

from ...diagnosis.evidence import Verdict
from ...diagnosis.hangs.deadlock import LATER_CALL, DeadlockDetector
from ...diagnosis.hangs.explain import describe_doubt, who_is_awaited
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.hangs.wording import describe
from ...diagnosis.report.text import describe_stacks
from ...model.errors import FailureKind
from ...model.spec import Timeouts
from ...model.text import name_ranks, printable, shorten
from ..commands import Emit
from ..inspections import Inspector, Round
from ..messages import Action, Depth
from ..step_tracker import PendingStep, StepTracker
from .reminders import Reminders, UsualPauses

#: The id of the step that each rank is busy with.
_Running = dict[int, int | None]
#: With None for a verdict, the step has stalled.
_Found = Callable[[float, PendingStep, Verdict | None], None]
_SLOW = 0.5
#: The same for a call that will fail the group unless the other ranks raise too.
_SLOW_TO_RAISE = 0.05
_FIRST_REMINDER, _REMINDER = 2.0, 5.0
_IN_STEP = (
    "No rank of a stream goes past a yield until all have reached it, so each must yield between "
    "the same two collectives."
)


def _needs_paused_ranks(step: PendingStep, waits: Waits, busy: set[int]) -> bool:
    """Whether only the ranks that are paused after an error could free the `busy` ones."""
    if not waits.all_waiting(busy):
        return False
    awaited = waits.awaited(step.waiting)
    if not awaited.isdisjoint(step.errors):
        return True
    # An idle rank outside the call may get its part later, and a thread may act at any time.
    others = (seen.view for rank, seen in waits.evidence.items() if rank not in step.errors)
    return awaited <= {*step.ranks, *busy} and all(each and not each.background for each in others)


def _with_hints_for(step: PendingStep, verdict: Verdict) -> Verdict:
    if verdict.kind == FailureKind.DEADLOCK and step.action == Action.NEXT:
        return verdict._replace(hints=(_IN_STEP, *verdict.hints))
    if step.action == Action.SCRIPT:
        return verdict._replace(hints=tuple(h.removesuffix(LATER_CALL) for h in verdict.hints))
    return verdict


class HangMonitor:
    def __init__(
        self,
        timeouts: Timeouts,
        steps: StepTracker,
        inspector: Inspector,
        found: _Found,
        holds_up_caller: Callable[[PendingStep], bool],
    ) -> None:
        self._holds_up_caller = holds_up_caller
        self._deadlock, self._stall = timeouts.deadlock, timeouts.stall
        self.start_over()
        self._members, self._steps, self._inspector = inspector.members, steps, inspector
        self._out, self._found = inspector.out, found
        self._asking = False
        self._next = self._probed_at = 0.0
        #: The step being watched, and when to remind of it.
        self._watched: int | None = None
        self._remind_at = 0.0
        #: What the launcher has said that it waits for.
        self.note = ""
        self._starting = ""

    def start_over(self) -> None:
        """Forget the waits that were seen, and any probe that is on its way."""
        self._detector = DeadlockDetector(self._deadlock)
        self._usual: UsualPauses = {}
        #: By step.
        self._reminders: dict[int, Reminders] = {}
        #: By step: when the caller was last seen not to wait for it.
        self._unawaited_at: dict[int, float] = {}
        self._outdated = True
        self._last_probe: tuple[int, Waits] | None = None

    def awaited(self, step: PendingStep) -> str:
        """What the step has been waiting for, by the last probe. Empty while it makes progress."""
        if self.note or self._last_probe is None or self._last_probe[0] != step.id:
            return self.note
        if self._reminders[step.id].stalled_for(self._probed_at, step) < _SLOW:
            return ""
        holdups, _ = who_is_awaited(self._last_probe[1], step.waiting)
        return f"waiting for {name_ranks(holdups)}" if holdups else ""

    def _running(self) -> _Running:
        current = self._steps.busy_with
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
        self._asking, self._outdated, before = True, False, self._running()
        self._inspector.ask(now, Depth.PROBE, partial(self._probed, step, before))

    def _remind(self, now: float, step: PendingStep, message: Callable[[], str]) -> None:
        if now >= self._remind_at and not step.is_call:
            self._remind_at = now + _REMINDER
            self._out(Emit("waiting", step.name, None, message()))

    def _probed(self, step: PendingStep, before: _Running, now: float, round: Round) -> None:
        self._asking, self._next = False, now + (_SLOW if now - step.began < 10 else 2 * _SLOW)
        if step is not self._steps.oldest() or round.silent or self._outdated:
            return
        # Evidence describes a moment during the round. It fits the ranks whose step is the same.
        running = {rank: id for rank, id in self._running().items() if id == before[rank]}
        waits = self._waits(round)
        self._last_probe, self._probed_at = (step.id, waits), now
        self._remind(now, step, lambda: who_is_awaited(waits, step.waiting)[1])
        slow = self._slow_steps(now, step)
        self._observe(now, slow, waits)
        verdict = self._judge(now, waits, running, round.left)
        for each in slow:
            if self._waits_for_failed_ranks(now, each, waits, running):
                why = "ranks wait for a failed one"
                self._found(now, each, Verdict(FailureKind.DEADLOCK, tuple(each.errors), why))
                return
        if verdict:
            stuck = self._stuck_step(now, slow, waits, verdict)
            self._found(now, stuck, _with_hints_for(stuck, verdict))
        else:
            self._check_stalls(now, slow)

    def _slow_steps(self, now: float, oldest: PendingStep) -> list[PendingStep]:
        """The oldest, and the calls that have been running for a while on other ranks."""
        beside = (
            step
            for step in self._steps.running.values()
            if step is not oldest and now - step.began >= _SLOW and step.waiting - step.deferred
        )
        return [oldest, *beside]

    def _observe(self, now: float, slow: list[PendingStep], waits: Waits) -> None:
        earlier, self._reminders = self._reminders, {}
        for step in slow:
            is_known = step.id in earlier
            self._reminders[step.id] = earlier.pop(step.id) if is_known else Reminders(self._usual)
            self._reminders[step.id].observe(now, step, waits)
        for ended in earlier.values():
            ended.learn()

    def _check_stalls(self, now: float, slow: list[PendingStep]) -> None:
        for step in slow:
            reminders = self._reminders[step.id]
            if reminders.stalled_for(now, step) >= self._stall:
                self._found(now, step, None)
                return
            if step.is_call and (quiet := reminders.due(now)):
                self._inspector.ask(now, Depth.LIVE, partial(self._remind_of_call, step, quiet))

    def _waits(self, round: Round) -> Waits:
        """A rank that has left does nothing more, whatever its process is still busy with."""
        left = round.left.intersection(round.evidence)
        gone = {rank: round.evidence[rank]._replace(state="X", view=None) for rank in left}
        return Waits(round.evidence | gone)

    def _judge(
        self, now: float, waits: Waits, running: _Running, left: frozenset[int]
    ) -> Verdict | None:
        """A caller that does not wait for a call may yet make the one that completes it."""
        steps = [self._steps.pending[id] for id in set(running.values()) if id is not None]
        self._unawaited_at = {
            step.id: self._unawaited_at.get(step.id, -math.inf)
            if self._holds_up_caller(step)
            else now
            for step in steps
        }
        members = {
            id: self._ranks_in(id)
            for id, at in self._unawaited_at.items()
            if now - at >= self._deadlock
        }
        return self._detector.observe(now, waits, running, members, left)

    def _waits_for_failed_ranks(
        self, now: float, step: PendingStep, waits: Waits, running: _Running
    ) -> bool:
        if not step.errors:
            return False
        if step.tentative and any(waits.all_waiting([rank]) for rank in step.waiting):
            return True
        busy = {rank for rank in self._members.everyone if running.get(rank, 0) is not None}
        return busy <= self._detector.standing(now) and _needs_paused_ranks(step, waits, busy)

    def _stuck_step(
        self, now: float, slow: list[PendingStep], waits: Waits, verdict: Verdict
    ) -> PendingStep:
        """The one that the verdict is about. An older one may be at work on other ranks."""
        waiting = {rank for rank in self._detector.settled(now) if waits.of(rank)}
        culprits = set(verdict.ranks)
        return min(
            slow,
            key=lambda step: (waiting.isdisjoint(step.waiting), culprits.isdisjoint(step.ranks)),
        )

    def _remind_of_call(self, step: PendingStep, quiet: float, now: float, round: Round) -> None:
        if step.id in self._steps.running and step.waiting:
            waits = self._waits(round)
            awaited, line = who_is_awaited(waits, step.waiting)
            call = "" if step.action == Action.SCRIPT else f" in call {shorten(step.name, 60)!r}"
            details = (*describe_doubt(waits), *describe_stacks(waits.evidence, awaited))
            message = printable(f"no progress{call} for {quiet:.0f} s; {line}")
            self._out(Emit("waiting", "call", None, message, details))

    def remind_of_exits(self, now: float) -> None:
        """For ranks whose work is done, and whose processes do not end."""

        def remind(now: float, round: Round) -> None:
            if late := {
                r: seen for r, seen in round.evidence.items() if r in self._members.unexited
            }:
                message = f"waiting for {name_ranks(late)} to exit: {describe(Waits(late), late)}"
                self._out(
                    Emit("waiting", "close", None, message, tuple(describe_stacks(late, late)))
                )

        self._inspector.ask(now, Depth.LIVE, remind)
