"""Every rank is ready, and calls go to the ranks in the order they were made."""

from ..commands import Emit
from ..messages import Step
from .closing import ClosingState
from .healthy import HealthyState


class RunningState(HealthyState):
    def enter(self) -> None:
        self.group.current, self.group.state, self.group.phase_name = self, "ready", "idle"
        self.group.out(Emit("ready", "idle"))

    def submit(self, now: float, step: Step, limit: float) -> None:
        self.group.dispatch(now, step, limit)
        if self.group.drain.active:
            self.group.drain.restart(now)

    def close(self, now: float) -> None:
        ClosingState(self.group).enter(now)
