"""Has the ranks of slow steps looked at, and acts on what the judge finds."""

import math
from collections.abc import Callable
from functools import partial

from ...diagnosis.evidence import Verdict
from ...diagnosis.hangs.deadlock import LATER_CALL
from ...diagnosis.hangs.explain import who_is_awaited
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.hangs.wording import describe, describe_harmless_threads
from ...diagnosis.judge import Judge, describe_holdup, waits_without
from ...diagnosis.questions import Depth
from ...diagnosis.reminders import Work
from ...diagnosis.report.text import describe_stacks
from ...model.errors import FailureKind
from ...model.text import name_ranks, printable, shorten
from ..commands import Emit
from ..inspections import Inspector, Round
from ..messages import Action
from ..step_tracker import PendingStep, StepTracker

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


def _as_work(step: PendingStep) -> Work:
    return Work(step.id, step.name, step.ranks, step.waiting, step.progressed)


def _with_hints_for(step: PendingStep, verdict: Verdict) -> Verdict:
    if verdict.kind == FailureKind.DEADLOCK and step.action == Action.NEXT:
        return verdict._replace(hints=(_IN_STEP, *verdict.hints))
    if step.action == Action.SCRIPT:
        return verdict._replace(hints=tuple(h.removesuffix(LATER_CALL) for h in verdict.hints))
    return verdict


class HangMonitor:
    def __init__(
        self,
        judge: Judge,
        steps: StepTracker,
        inspector: Inspector,
        found: _Found,
        holds_up_caller: Callable[[PendingStep], bool],
    ) -> None:
        self._judge, self._holds_up_caller = judge, holds_up_caller
        self._members, self._steps, self._inspector = inspector.members, steps, inspector
        self._out, self._found = inspector.out, found
        self._asking = self._outdated = False
        self._next = 0.0
        #: The step being watched, and when to remind of it.
        self._watched: int | None = None
        self._remind_at = 0.0
        #: What the launcher has said that it waits for.
        self.note = ""
        self._starting = ""

    def start_over(self) -> None:
        """Forget the waits that were seen, and any look that is on its way."""
        self._judge.forget_waits()
        self._outdated = True

    def awaited(self, step: PendingStep) -> str:
        """What the step has been waiting for, by the last look. Empty while it makes progress."""
        if self.note:
            return self.note
        holdups = self._judge.holdups(_as_work(step))
        return f"waiting for {name_ranks(holdups)}" if holdups else ""

    def _running(self) -> _Running:
        current = self._steps.busy_with
        return {r: step.id if (step := current(r)) else None for r in self._members.everyone}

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
        self._inspector.ask(now, Depth.LIGHT, partial(self._looked, step, before))

    def _remind(self, now: float, step: PendingStep, message: Callable[[], str]) -> None:
        if now >= self._remind_at and not step.is_call:
            self._remind_at = now + _REMINDER
            self._out(Emit("waiting", step.name, None, message()))

    def _looked(self, step: PendingStep, before: _Running, now: float, round: Round) -> None:
        self._asking, self._next = False, now + (_SLOW if now - step.began < 10 else 2 * _SLOW)
        if step is not self._steps.oldest() or round.silent or self._outdated:
            return
        # Evidence describes a moment during the round. It fits the ranks whose step is the same.
        running = {rank: id for rank, id in self._running().items() if id == before[rank]}
        slow = self._slow_steps(now, step)
        work = self._work(slow, running)
        found = self._judge.observe(now, round.evidence, round.left, work, running)
        self._remind(now, step, lambda: who_is_awaited(found.waits, step.waiting)[1])
        for each in slow.values():
            if self._waits_for_failed_ranks(now, each, found.waits, running):
                why = "ranks wait for a failed one"
                self._found(now, each, Verdict(FailureKind.DEADLOCK, tuple(each.errors), why))
                return
        if found.stuck:
            stuck = slow[found.stuck.id]
            if found.deadlock:
                self._say_what_was_ruled_out(now, stuck, found.waits)
            self._found(now, stuck, found.deadlock and _with_hints_for(stuck, found.deadlock))
        for due, seconds in found.reminders:
            if slow[due.id].is_call:
                remind = partial(self._remind_of_call, slow[due.id], seconds)
                self._inspector.ask(now, Depth.LIVE, remind)

    def _say_what_was_ruled_out(self, now: float, step: PendingStep, waits: Waits) -> None:
        """Listeners hear who is awaited before a call is ended beside running threads."""
        details = describe_harmless_threads(waits.evidence, waits.evidence)
        if details and step.is_call and step.action != Action.SCRIPT:
            line = who_is_awaited(waits, step.waiting)[1]
            self._say_of_call(step, now - step.progressed, line, tuple(details))

    def _slow_steps(self, now: float, oldest: PendingStep) -> dict[int, PendingStep]:
        """By id: the oldest, and the calls that have been running for a while on other ranks."""
        beside = (
            step
            for step in self._steps.running.values()
            if now - step.began >= _SLOW and step.waiting - step.deferred
        )
        return {step.id: step for step in (oldest, *beside)}

    def _work(self, slow: dict[int, PendingStep], running: _Running) -> list[Work]:
        """Describes the slow steps to the judge, and any other that a rank is busy with."""
        paused, work = self._steps.paused, []
        for id in dict.fromkeys((*slow, *running.values())):
            if id is not None:
                step = self._steps.pending[id]
                described = _as_work(step)._replace(
                    is_timed=id in slow,
                    is_awaited=self._holds_up_caller(step),
                    # Ranks that are paused in an earlier call will come once that is decided.
                    excused={rank for rank, earlier in paused.items() if earlier is not step},
                )
                work.append(described)
        return work

    def _waits_for_failed_ranks(
        self, now: float, step: PendingStep, waits: Waits, running: _Running
    ) -> bool:
        if not step.errors:
            return False
        if step.tentative and any(waits.all_waiting([rank]) for rank in step.waiting):
            return True
        busy = {rank for rank in self._members.everyone if running.get(rank, 0) is not None}
        return busy <= self._judge.standing(now) and _needs_paused_ranks(step, waits, busy)

    def _remind_of_call(self, step: PendingStep, quiet: float, now: float, round: Round) -> None:
        if step.id in self._steps.running and step.waiting:
            line, details = describe_holdup(waits_without(round.evidence, round.left), step.waiting)
            self._say_of_call(step, quiet, line, details)

    def _say_of_call(
        self, step: PendingStep, quiet: float, line: str, details: tuple[str, ...]
    ) -> None:
        call = "" if step.action == Action.SCRIPT else f" in call {shorten(step.name, 60)!r}"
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
