"""Something has gone wrong, and the failure window is open.

Requests are ignored, even an abort: the window is short, and knows a better cause. A signal is
not, since it may be what went wrong.
"""

from ...diagnosis.blame import Stage
from ...diagnosis.evidence import Verdict
from ..failure_window import FailureWindow
from ..step_tracker import PendingStep
from .live import JudgingState
from .stopping import StoppingState

#: A scheduler that signals every process may reach the ranks this long before the command.
_SIGNAL_LAG = 1.0


class FailingState(JudgingState):
    def enter(self, now: float, stage: Stage) -> FailureWindow:
        group = self.group
        group.current = self
        self._open = FailureWindow(now, stage, group.steps, group.inspector, self._conclude)
        lag_ends = group.host_signalled_at + _SIGNAL_LAG
        #: Until then the window waits for the signal that its first report may have come of.
        self._held_until = lag_ends if now < lag_ends else None
        return self._open

    @property
    def wake_at(self) -> float:
        own = max(self._open.wake_at, self._held_until or 0.0)
        return min(own, self.group.inspector.wake_at)

    def stop(self, now: float, signal: int, eviction: Verdict | None = None) -> None:
        if self._held_until is not None or self._open.has_only_victims:
            StoppingState(self.group).enter(now, self._open.stage, signal, eviction)
        else:
            self._warn_ranks(signal)

    def deadlocked(self, now: float, step: PendingStep, verdict: Verdict | None) -> None:
        self._give_up_recovery(now, step)  # Otherwise the window has its evidence already.

    def tick(self, now: float) -> None:
        if now >= (self._held_until or 0.0):
            self._open.tick(now)

    def _conclude(self, now: float, cause: Verdict) -> None:
        if self.group.current is self:  # A stop may have overtaken the window's last inspection.
            self._fail_group(now, cause)

    def _window(self, now: float, stage: Stage) -> FailureWindow:
        return self._open

    def _answered(self, now: float, step: PendingStep, rank: int) -> None:
        self._open.finished(now, rank)
        if step.tentative:
            self._give_up_recovery(now, step)
        else:
            super()._answered(now, step, rank)
