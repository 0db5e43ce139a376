"""A clean close: drain, close the workers, join their threads, leave, and wait for the exits."""

import math
from functools import partial

from ...diagnosis.evidence import Exited
from ...diagnosis.reminders import FIRST
from ...model.text import name_ranks
from ..commands import Emit
from ..messages import Action, FromHost, Step
from ..step_tracker import PendingStep
from .healthy import HealthyState
from .killing import KillingState

#: The least time for what follows a wait for threads, and for the exits.
_RESERVE = 2.0


class ClosingState(HealthyState):
    #: Once every rank has left: when to stop waiting for their processes to exit by themselves.
    _exit_by: float | None = None
    _remind_at = math.inf

    def enter(self, now: float) -> None:
        group = self.group
        group.current, group.state, group.phase_name = self, "draining", "drain"
        group.out(Emit("draining", "drain"))
        group.drain.wait(now, now + group.timeouts.drain, self._close_workers)

    def receive(self, now: float, host: int, message: FromHost) -> None:
        super().receive(now, host, message)
        if isinstance(message, Exited):
            self._sweep_if_exited(now)

    def tick(self, now: float) -> None:
        super().tick(now)
        if now >= self._remind_at and self.group.current is self:
            self._remind_at = math.inf
            self.group.monitor.remind_of_exits(now)
        self._sweep_if_exited(now)

    def _close_workers(self, now: float) -> None:
        self.group.phase_name, self._close_by = "close", now + self.group.timeouts.drain
        self._send(Action.CLOSE, now)

    def _send(self, action: Action, now: float) -> None:
        if self.group.members.left:  # A script's ranks have left already.
            self._await_exits(now)
            return
        step = Step(next(self.group.step_ids), action, "close", self._close_by - now)
        if action == Action.JOIN:  # Threads may take all the time left, and the close then goes on.
            self._close_by += _RESERVE
        self.group.dispatch(now, step, math.inf)

    def _pass_barrier(self, now: float, step: PendingStep) -> None:
        if step.action == Action.LEAVE:
            self._await_exits(now)
        else:  # A worker's close, or a thread, may have sent messages of its own.
            following = Action.JOIN if any(step.values.values()) else Action.LEAVE
            self.group.drain.wait(now, self._close_by, partial(self._send, following))

    def _await_exits(self, now: float) -> None:
        self._exit_by, self._close_by = max(self._close_by, now + _RESERVE), math.inf
        self._remind_at = now + FIRST
        self._sweep_if_exited(now)

    def _sweep_if_exited(self, now: float) -> None:
        group, late = self.group, self.group.members.unexited
        if group.current is not self or self._exit_by is None or (late and now < self._exit_by):
            return
        if late:
            text = f"killing {name_ranks(late)}, still in destructors at Timeouts.drain"
            group.out(Emit("notice", "close", None, text))
        KillingState(group).enter(now, None)
