"""What every state before the kill does with the ranks' answers and reports."""

import abc

from ...diagnosis import blame
from ...diagnosis.blame import Report, Stage
from ...diagnosis.evidence import Exited, Failed, HostFailed, RankError, Verdict
from ...diagnosis.questions import Inspected
from ...model.text import describe_exit
from .. import messages as m
from .. import recovery
from ..commands import Emit, Fail, Resolve, Send
from ..failure_window import FailureWindow
from ..step_tracker import PendingStep
from .base import MachineState
from .killing import KillingState


class LiveState(MachineState, abc.ABC):
    @abc.abstractmethod
    def _report(self, now: float, report: Report) -> None:
        """A rank has raised or exited."""

    @abc.abstractmethod
    def _give_up_recovery(self, now: float, step: PendingStep) -> None:
        """Not every rank raises the call's tentative errors, so they are failures after all."""

    def _step_ended(self, now: float, step: PendingStep) -> None:
        """Every rank of the step has answered."""

    def caller_failed(self, now: float, rank: int, error: RankError) -> None:
        self._report(now, Failed(rank, None, error))

    def fail(self, now: float, verdict: Verdict) -> None:
        hosts = self.group.members.hosts
        self._fail_group(now, blame.place(verdict, self.group.stage(), hosts))

    def lost(self, now: float, host: int, why: str) -> None:
        members = self.group.members
        ranks = members.host_ranks[host]
        # The first host has the store, which the other ranks may still need.
        if host and host in members.nodes and all(rank in members.left for rank in ranks):
            del members.heard[host]
            members.unexited.difference_update(ranks)
            where = f"node {members.nodes[host]} ({members.host_names[host]})"
            text = f"{where} has gone, after its ranks had ended; the others go on"
            self.group.out(Emit("notice", self.group.phase, None, text))
            return
        self._fail_group(now, members.unreachable(host, self.group.stage(), why))
        self.group.current.lost(now, host, why)

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        group = self.group
        match message:
            case m.Done():
                self._done(now, message)
            case m.Deferred():
                group.steps.defer(message, now)
            case Failed() if message.recovery:
                self._answered(now, group.steps.failed(message, now), message.rank)
            case Exited() if message.rank in group.members.left:
                self._exited_after_leaving(message)
            case Exited(status=0) if group.steps.ends_by_exiting(message.rank):
                self._exited_after_leaving(message)
                group.debuggers.hear(now, m.Debugging(message.rank, at_prompt=False))
                self._done(now, m.Done(message.rank, 0))
            case Failed() | Exited():
                self._report(now, message)
            case m.Progress():
                group.members.progress[message.rank] = message.message
                group.steps.progressed(message.rank, now)
                group.out(Emit("progress", group.phase, message.rank, message.message))
            case m.Notice() if message.topic and message.topic in group.noticed:
                pass
            case m.Notice():
                group.noticed.add(message.topic)
                group.out(Emit("notice", group.phase, message.rank, message.message))
            case m.Debugging():
                group.debuggers.hear(now, message)
                group.monitor.start_over()
            case m.Heartbeat():
                group.stops.hear(now, host, message)
            case m.HostSignalled():
                group.host_signalled_at = now
            case m.Launched():
                group.members.pids.update(message.pids)
            case Inspected():
                group.inspector.receive(now, host, message)
            case m.Counted():
                self._counted(now, message)
            case HostFailed():
                name = group.members.host_names[host]
                self._fail_group(now, blame.from_host(message, name, group.stage()))
        if group.held.has_calls and group.current is self:
            self._release_held(now)

    def _release_held(self, now: float) -> None:
        """Ranks may have become free for calls that were held."""

    def _counted(self, now: float, counted: m.Counted) -> None:
        """A rank has answered a round of the drain."""

    def _exited_after_leaving(self, exit: Exited) -> None:
        """Its work is done and only destructors were left, so this fails nothing."""
        if exit.rank in self.group.members.unexited and exit.status:
            text = f"rank {exit.rank} {describe_exit(exit.status)} in its destructors"
            self.group.out(Emit("notice", "close", exit.rank, f"{text}, after its work was done"))
        self.group.members.unexited.discard(exit.rank)

    def _done(self, now: float, done: m.Done) -> None:
        step, members = self.group.steps.done(done, now), self.group.members
        if done.marks:
            self.group.agreement.comparison.note(done.rank, done.marks)
        if self.group.state == "starting":
            members.seconds.setdefault(step.name, {})[done.rank] = now - step.began
        elif step.action in m.LAST_ACTIONS:
            members.left[done.rank] = None
        self._answered(now, step, done.rank)

    def _answered(self, now: float, step: PendingStep, rank: int) -> None:
        group = self.group
        if step.tentative and recovery.disagree(step):
            self._give_up_recovery(now, step)
        elif step.waiting:
            return
        elif (step.errors or step.exhausted) and recovery.half_done(step):
            self._fail_group(
                now, recovery.unrecovered(step, group.stage(step), group.members.hosts)
            )
        else:
            paused = group.steps.retire(step, now)
            if step.is_call:
                if paused:
                    group.out(Send(group.members.hosts_of(paused), m.Resume(paused)))
                answer = Resolve(step.id, step.values, step.errors, step.exhausted)
                group.agreement.after_check(now, step, lambda now: group.out(answer))
            self._step_ended(now, step)

    def _warn_ranks(self, signal: int) -> None:
        """A checkpoint needs all of its time, so the signal does not wait for the verdict."""
        group = self.group
        if group.stop_signal is None:
            group.stop_signal = signal
            if group.grace:
                group.out(Send(group.members.hosts_of(), m.Stop(signal)))

    def _fail_group(self, now: float, cause: Verdict) -> None:
        if isinstance(self.group.current, LiveState):
            self.group.state, self.group.phase_name = "failed", cause.phase
            self.group.out(Fail(cause))
            KillingState(self.group).enter(now, cause)


class JudgingState(LiveState):
    """A state in which a rank's error or exit is evidence, for the failure window."""

    @abc.abstractmethod
    def _window(self, now: float, stage: Stage) -> FailureWindow:
        """The failure window, which this opens if it is not open yet."""

    def _report(self, now: float, report: Report) -> None:
        steps, named = self.group.steps, report.step if isinstance(report, Failed) else None
        own = None if named is None else steps.pending.get(named)
        stage = self.group.stage(own or steps.busy_with(report.rank))
        self._window(now, stage).hear(now, report, stage)

    def _give_up_recovery(self, now: float, step: PendingStep) -> None:
        stage = self.group.stage(step)
        window = self._window(now, stage)
        for rank in step.tentative:
            window.hear(now, Failed(rank, step.id, step.errors[rank]), stage)
