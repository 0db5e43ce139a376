"""The first state: hosts launch their ranks, which then run each phase behind a barrier."""

from collections.abc import Sequence

from ...diagnosis import preflight
from .. import messages as m
from ..commands import Emit, Parked, Send
from ..step_tracker import PendingStep
from .healthy import HealthyState
from .running import RunningState


class StartingState(HealthyState):
    def enter(self, now: float) -> None:
        """The launch phase's clock starts here, before there are hosts to send its step to."""
        group = self.group
        group.current = self
        group.out(Emit("phase_started", "launch"))
        self._setup = m.Step(next(group.step_ids), m.Action.SETUP, "launch")
        limit = group.timeouts.for_phase("launch")
        group.steps.add(PendingStep(self._setup, group.members.everyone, limit, now), now)
        self._store: m.Address | None = None

    def placing(self, now: float, note: str) -> None:
        self.group.monitor.note = note
        if note:
            self.group.out(Emit("waiting", "launch", None, note))

    def launch_overdue(self, now: float) -> bool:
        step = self.group.steps.pending.get(self._setup.id)
        return step is not None and now - step.progressed >= step.limit

    def launch(self, now: float, hosts: Sequence[tuple[str, m.Launch]]) -> None:
        group = self.group
        group.monitor.note = ""
        group.members.place(now, [(name, tuple(s.rank for s in to.slots)) for name, to in hosts])
        group.members.nodes = {i: to.node for i, (_, to) in enumerate(hosts) if to.node is not None}
        own = [s.rank for _, to in hosts for s in to.slots if s.location is m.Location.PROCESS]
        group.members.unexited.update(own)
        self._any_hosted = len(own) < len(group.members.everyone)
        self._unlaunched = set(range(len(hosts)))
        for index, (_, launch) in enumerate(hosts):
            group.out(Send((index,), launch))

    def close(self, now: float) -> None:
        self.abort(now, "closed while starting")

    def resume(self, now: float) -> None:
        if self.group.parked:
            self.group.parked = False
            self._begin_phase(now)

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        super().receive(now, host, message)
        if isinstance(message, m.Launched):
            self._store = self._store or message.store
            self._unlaunched.discard(host)
            if not self._unlaunched and self._store:
                hosts = self.group.members.hosts_of()
                setup = m.Setup(self.group.settings, self._store, len(hosts), self._any_hosted)
                self.group.out(Send(hosts, self._setup._replace(payload=setup)))

    def _pass_barrier(self, now: float, step: PendingStep) -> None:
        group = self.group
        if verdict := preflight.objection(step.name, step.values, group.settings.spec.share_gpus):
            self.fail(now, verdict)
            return
        if step.name == "device" and (shared := preflight.shared_gpu(step.values)):
            text = f"{shared.summary}, so NCCL joins ranks by sockets, which is slow"
            group.out(Emit("notice", step.name, None, text))
        group.members.results[step.name] = step.values if step.name != "preflight" else {}
        group.timings[step.name] = took = now - step.began
        group.out(Emit("phase_finished", step.name, None, f"{took:.3f} s"))
        if not group.phases:
            RunningState(group).enter()
            return
        group.phase_name = group.phases[0][0]
        if group.phase_name == group.park_before:
            group.parked = True
            group.out(Parked())
        else:
            self._begin_phase(now)

    def _begin_phase(self, now: float) -> None:
        group = self.group
        _, payload = group.phases.popleft()
        group.out(Emit("phase_started", group.phase_name))
        phase = m.Step(next(group.step_ids), m.Action.PHASE, group.phase_name, payload)
        group.dispatch(now, phase, group.timeouts.for_phase(phase.name))
