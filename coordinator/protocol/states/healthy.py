"""What starting, running and closing have in common: nothing is wrong yet, and deadlines run."""

import math
from collections.abc import Callable

from ...diagnosis.blame import Stage
from ...diagnosis.evidence import AllEvidence, Verdict
from ...diagnosis.questions import INSPECTION_TAIL, Depth
from ...diagnosis.report.inspection import Inspection
from ...model.errors import FailureKind
from ...model.text import shorten, signal_name
from .. import messages as m
from .. import recovery
from ..commands import Emit, Resolve
from ..failure_window import FailureWindow
from ..inspections import Round
from ..step_tracker import PendingStep
from .failing import FailingState
from .killing import KillingState
from .live import JudgingState
from .stopping import StoppingState


class HealthyState(JudgingState):
    _close_by = math.inf

    @property
    def wake_at(self) -> float:
        return min(self.group.drain.wake_at, self.group.inspector.wake_at)

    def inspect(self, now: float, request_id: int, whole_log: bool = False) -> None:
        def answer(now: float, round: Round) -> None:
            activity = self.group.activity(now)
            # The evidence has newer word than the last look on who is awaited.
            found = Inspection(round.evidence, activity._replace(note=self.group.monitor.note))
            self.group.out(Resolve(request_id, {}, {}, inspection=found))

        tail = None if whole_log else INSPECTION_TAIL
        self.group.inspector.ask(now, Depth.LIVE, answer, brisk=True, tail=tail)

    def drain(self, now: float, request_id: int) -> None:
        def drained(now: float) -> None:
            del self.group.drain_requests[request_id]
            answer = Resolve(request_id, {}, {})
            self.group.agreement.after_check(now, None, lambda now: self.group.out(answer))

        if self.group.state != "starting":
            self.group.drain_requests[request_id] = drained
            self.group.drain.wait(now, now + self.group.timeouts.drain, drained)

    def cancel_drain(self, now: float, request_id: int) -> None:
        if drained := self.group.drain_requests.get(request_id):
            self.group.drain.withdraw(now, drained)
            drained(now)

    def abort(self, now: float, reason: str) -> None:
        stage = self.group.stage()
        summary = shorten(f"aborted {stage.where}: {reason}", 500)
        self._fail_group(now, Verdict(FailureKind.ABORTED, (), summary, phase=stage.phase))

    def dismiss(self, now: float) -> None:
        KillingState(self.group).enter(now, None)

    def stop(self, now: float, signal: int, eviction: Verdict | None = None) -> None:
        if self.group.members.pids:
            StoppingState(self.group).enter(now, self.group.stage(), signal, eviction)
        elif eviction:
            self.fail(now, eviction)
        else:
            self.abort(now, f"it was stopped by {signal_name(signal)}")

    def notice(self, now: float, message: str) -> None:
        self.group.out(Emit("notice", self.group.phase, None, message))

    def deadlocked(self, now: float, step: PendingStep, verdict: Verdict | None) -> None:
        if step.tentative:
            self._give_up_recovery(now, step)
        elif verdict:
            self._window(now, self.group.stage(step)).stuck(now, lambda _: verdict)
        else:
            summary = f"ranks waited for {self.group.timeouts.stall:g} s and no operation completed"
            setting = "--stall" if step.action == m.Action.SCRIPT else "Timeouts.stall"
            self._window(now, self.group.stage(step)).overdue(now, step, summary, setting)

    def disagreed(
        self, now: float, step: PendingStep | None, explain: Callable[[AllEvidence], Verdict]
    ) -> None:
        self._window(now, self.group.stage(step)).stuck(now, explain)

    def tick(self, now: float) -> None:
        if self.group.debuggers.active:
            return
        self._check_deadlines(now)
        if self.group.current is self:
            self.group.drain.tick(now)
            self.group.monitor.tick(now)
            self.group.agreement.tick(now)

    def _window(self, now: float, stage: Stage) -> FailureWindow:
        return FailingState(self.group).enter(now, stage)

    def _release_held(self, now: float) -> None:
        if self.group.held.release(now) and self.group.drain.active:
            self.group.drain.restart(now)

    def _counted(self, now: float, counted: m.Counted) -> None:
        self.group.drain.receive(now, counted)

    def _step_ended(self, now: float, step: PendingStep) -> None:
        def pass_barrier(now: float) -> None:
            if self.group.current is self:
                self._pass_barrier(now, step)

        if not step.is_call:
            self.group.agreement.after_check(now, step, pass_barrier)
        elif self.group.drain.active:
            self.group.drain.restart(now)

    def _pass_barrier(self, now: float, step: PendingStep) -> None:
        """Every rank has ended a step of ours."""

    def _check_deadlines(self, now: float) -> None:
        group = self.group
        limit, running = group.timeouts.drain, group.steps.running.values()
        late = next((step for step in running if now - step.progressed >= step.limit), None)
        helper = group.stops.helper(overdue=late is not None)
        if stopped := group.stops.ranks():
            self._window(now, group.stage()).stuck(now, lambda _: stopped)
        elif helper and group.state == "starting":  # A running group may never need it again.
            self.fail(now, helper)
        elif step := next((step for step in running if recovery.is_overdue(step, now)), None):
            self._give_up_recovery(now, step)
        elif late:
            setting = "Timeouts.call" if late.is_call else f"Timeouts.phases[{late.name!r}]"
            setting += " or call ctx.progress()"
            summary = f"no progress for {late.limit:g} s"
            if late.action == m.Action.SCRIPT:  # It has no way to report progress.
                summary = f"the script had run for {late.limit:g} s, the limit on its total time"
                setting = "--timeout, or use --stall in its place"
            summary += f", and {helper.summary}" if helper else ""
            self._window(now, group.stage(late)).overdue(now, late, summary, setting)
        elif now >= min(group.drain.deadline, self._close_by) and not group.agreement.is_holding:
            window = self._window(now, group.stage())
            if step := group.steps.oldest():
                summary = f"{step.name!r} was still running after {limit:g} s"
                window.overdue(now, step, summary, "Timeouts.drain")
            else:
                unfinished = group.drain.unfinished(now, limit)
                window.stuck(now, lambda _: unfinished)
