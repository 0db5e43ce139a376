"""What the states share, and the inputs that each one may act on."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from ...diagnosis.blame import Stage
from ...diagnosis.evidence import AllEvidence, RankError, Verdict
from ...diagnosis.judge import Judge
from ...diagnosis.report.activity import Activity
from ...model.layout import stage_of
from ...model.spec import Timeouts
from ...model.status import State
from ...model.text import shorten
from .. import messages as m
from ..commands import Command, Send
from ..drain import Drain
from ..held_calls import HeldCalls
from ..inspections import Inspector
from ..members import Members
from ..monitors.agreement_monitor import AgreementMonitor
from ..monitors.debugger_pause import DebuggerPause
from ..monitors.hang_monitor import HangMonitor
from ..monitors.stop_tracker import StopTracker
from ..monitors.straggler_monitor import StragglerMonitor
from ..step_tracker import PendingStep, StepTracker

#: The names and functions (None if built in) of the phases after `launch`.
PhaseList = Sequence[tuple[str, m.Payload]]


class SharedState:
    def __init__(
        self, world_size: int, timeouts: Timeouts, settings: m.GroupSettings, phases: PhaseList
    ) -> None:
        self.timeouts, self.settings, self.phases = timeouts, settings, deque(phases)
        self.current = MachineState(self)
        #: As `Status` shows it. While the failure window is open, it is still the earlier one.
        self.state: State = "starting"
        self.phase_name = "launch"
        self.timings: dict[str, float] = {}
        self.finished = False
        self.grace = timeouts.grace
        #: The signal that has stopped the job, and when an agent last got such a signal itself.
        self.stop_signal: int | None = None
        self.host_signalled_at = -math.inf
        self.commands: deque[Command] = deque()
        self.out = out = self.commands.append
        #: For our own steps. A call's id is that of its request, from 0 up.
        self.step_ids = itertools.count(-1, -1)
        self.members = members = Members(world_size)
        self.steps = steps = StepTracker(world_size)
        self.held = HeldCalls(steps, members.everyone, self.dispatch, out)
        #: The phase ahead of which the start waits for `resume`, and whether it does now.
        self.park_before: str | None = None
        self.parked = False
        #: The topics of the notices that the user has had.
        self.noticed: set[str] = set()
        self.inspector = Inspector(members, out)
        self.drain = Drain(members, steps, out)
        self.drain_requests: dict[int, Callable[[float], None]] = {}
        self.stops = StopTracker(members, timeouts.heartbeat)
        self.debuggers = DebuggerPause(steps)
        #: Whether the caller waits for the answer to this request. Whoever runs the machine knows.
        self.is_awaited: Callable[[int], bool] = lambda request_id: True
        spec = settings.spec
        stages = partial(stage_of, tp=spec.tensor_parallel, pp=spec.pipeline_parallel)
        self.judge = Judge(timeouts.deadlock, timeouts.stall, stages)
        self.monitor = HangMonitor(
            self.judge,
            steps,
            self.inspector,
            lambda *found: self.current.deadlocked(*found),
            self._holds_up_caller,
        )
        self.stragglers = StragglerMonitor(self.judge, spec, steps, self.inspector)
        self.agreement = AgreementMonitor(
            spec.record,
            steps,
            self.inspector,
            lambda *found: self.current.disagreed(*found),
            lambda: self.phase,
        )

    @property
    def phase(self) -> str:
        if self.phase_name != "idle":
            return self.phase_name
        return "drain" if self.drain.active else "call" if self.steps.pending else "idle"

    def _holds_up_caller(self, step: PendingStep) -> bool:
        """Whether the caller waits for it, or for something that can only come after it."""
        if not step.is_call or self.state == "draining" or self.drain.active or self.held.queue:
            return True
        behind = (
            each
            for each in self.steps.pending.values()
            if each.id >= step.id and not each.waiting.isdisjoint(step.waiting)
        )
        return any(self.is_awaited(each.id) for each in behind)

    def stage(self, step: PendingStep | None = None) -> Stage:
        if self.state == "starting":
            where = "while parked before" if self.parked else "in"
            return Stage(self.phase_name, f"{where} phase {self.phase_name!r}")
        if step is None and self.phase == "call":
            step = self.steps.oldest()
        if step is not None and step.is_call:
            return Stage("call", f"in call {shorten(step.name, 60)!r}")
        places = {"idle": "while idle", "drain": "during the drain", "close": "while closing"}
        return Stage(self.phase, places[self.phase])

    def activity(self, now: float) -> Activity:
        members, step = self.members, self.steps.oldest()
        known = Activity(
            self.settings.group,
            self.state,
            self.phase,
            len(members.everyone),
            stragglers=self.judge.stragglers,
            hosts=dict(members.hosts),
            agents=dict(members.host_index),
            pids=dict(members.pids),
            waited=dict(members.waited),
            parked=self.parked,
            all_reduce_share=members.all_reduce_share(),
        )
        if step is None or self.state == "failed":
            return known
        known = known._replace(seconds=now - step.began, note=self.monitor.awaited(step))
        if not step.is_call:
            return known
        script = step.action == m.Action.SCRIPT
        queued = len(self.steps.pending) - 1 + len(self.held.queue)
        return known._replace(call=step.name, queued=queued, is_script=script)

    def dispatch(self, now: float, step: m.Step, limit: float) -> None:
        self.steps.add(PendingStep(step, step.ranks or self.members.everyone, limit, now), now)
        self.out(Send(self.members.hosts_of(step.ranks), step))


class MachineState:
    """Ignores every input, as a machine does once it has finished."""

    def __init__(self, group: SharedState) -> None:
        self.group = group

    @property
    def wake_at(self) -> float:
        return math.inf

    def submit(self, now: float, step: m.Step, limit: float) -> None:
        """The caller makes a call. Once closing has begun it is never run."""

    def submit_in_turn(self, now: float, step: m.Step, limit: float) -> None:
        """The same, but it is held until its ranks have ended the earlier calls of its kind."""

    def resume(self, now: float) -> None:
        """A parked start goes on."""

    def dismiss(self, now: float) -> None:
        """The group was never used. It ends without an error, and without its workers' `close`."""

    def inspect(self, now: float, request_id: int, whole_log: bool = False) -> None:
        """Somebody asks what every rank is doing."""

    def drain(self, now: float, request_id: int) -> None:
        """The caller waits until no call, message or hold is left."""

    def cancel_drain(self, now: float, request_id: int) -> None:
        """Nobody waits for that drain any more, so its deadline must not end the group."""

    def close(self, now: float) -> None:
        """The caller asks for a clean end."""

    def abort(self, now: float, reason: str) -> None:
        """The caller asks for the kill."""

    def stop(self, now: float, signal: int, eviction: Verdict | None = None) -> None:
        """The same, for a signal that the ranks get too, with a report of where each one was.

        `eviction` says which node was told to stop, where the others might go on without it.
        """

    def skip_grace(self, now: float) -> None:
        """The caller will not wait for `Timeouts.grace`."""
        self.group.grace = 0.0

    def forward(self, now: float, signal: int) -> None:
        """The caller passes a signal on to a script's ranks."""

    def caller_failed(self, now: float, rank: int, error: RankError) -> None:
        """The caller, which is this rank, lost a peer in a collective of its own."""

    def placing(self, now: float, note: str) -> None:
        """The launcher says what it is waiting for."""

    def launch_overdue(self, now: float) -> bool:
        """Whether the next tick will end the launch, so that the launcher can say why first."""
        return False

    def notice(self, now: float, message: str) -> None:
        """The launcher has news that is no failure."""

    def fail(self, now: float, verdict: Verdict) -> None:
        """The launcher could not place or reach the group."""

    def deadlocked(self, now: float, step: PendingStep, verdict: Verdict | None) -> None:
        """The hang monitor has found that this step can never end, or with None, that it stalls."""

    def disagreed(
        self, now: float, step: PendingStep | None, explain: Callable[[AllEvidence], Verdict]
    ) -> None:
        """The ranks have not done the same, in this step if it is known."""

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        """An agent has sent a message."""

    def lost(self, now: float, host: int, why: str) -> None:
        """An agent is gone or silent."""

    def tick(self, now: float) -> None:
        """Time has passed."""
