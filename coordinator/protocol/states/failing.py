"""Something has gone wrong, and the failure window is open.

Requests are ignored, even an abort: the window is short, and knows a better cause.
"""

from ...diagnosis.blame import Stage
from ...diagnosis.evidence import Verdict
from ..failure_window import FailureWindow
from ..step_tracker import PendingStep
from .live import LiveState


class FailingState(LiveState):
    def enter(self, now: float, stage: Stage) -> FailureWindow:
        group = self.group
        group.current = self
        self._open = FailureWindow(now, stage, group.steps, group.inspector, self._fail_group)
        return self._open

    @property
    def wake_at(self) -> float:
        return min(self._open.wake_at, self.group.inspector.wake_at)

    def deadlocked(self, now: float, step: PendingStep, verdict: Verdict | None) -> None:
        self._give_up_recovery(now, step)  # Otherwise the window has its evidence already.

    def tick(self, now: float) -> None:
        self._open.tick(now)

    def _window(self, now: float, stage: Stage) -> FailureWindow:
        return self._open

    def _answered(self, now: float, step: PendingStep, rank: int) -> None:
        self._open.finished(now, rank)
        if step.tentative:
            self._give_up_recovery(now, step)
        else:
            super()._answered(now, step, rank)
