"""Every rank is ready, and calls go to the ranks in the order they were made."""

from ..commands import Emit, Send
from ..messages import Forward, Step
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

    def submit_in_turn(self, now: float, step: Step, limit: float) -> None:
        self.group.held.add(step, limit)
        self._release_held(now)

    def tick(self, now: float) -> None:
        super().tick(now)
        if self.group.current is self and not self.group.debuggers.active:
            self.group.stragglers.tick(now)

    def forward(self, now: float, signal: int) -> None:
        self.group.out(Send(self.group.members.hosts_of(), Forward(signal)))

    def close(self, now: float) -> None:
        ClosingState(self.group).enter(now)
