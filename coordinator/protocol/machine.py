"""The coordinator's decisions: an event and the time go in, commands come out. No I/O.

Invariants:
- No rank is sent a phase until every rank has ended the one before.
- Every rank is sent its steps in one order.
- Until `Finish`, something that was asked for has a deadline, or nothing is asked for.
- Failure is final. `Fail` comes at most once and before `Kill`; nothing heard later is evidence.
- `Finish` comes exactly once, last.

The driver delivers everything that has arrived before it calls `tick`, and ticks at `wake_at` and
at least every `pace` seconds.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from ..diagnosis import blame, preflight
from ..diagnosis.blame import Report, Stage
from ..diagnosis.evidence import RankError, Verdict
from ..model.errors import FailureKind
from ..model.spec import Timeouts
from ..model.status import State
from ..model.text import shorten
from . import messages as m
from . import recovery
from .commands import Cause, Command, Emit, Fail, Finish, Resolve, Send
from .drain import Drain
from .exits import RESERVE, ExitWaiter
from .failure_window import FailureWindow, silent_host, unrecovered
from .hang_monitor import HangMonitor
from .inspections import Inspector
from .members import Members
from .messages import Action, Step
from .step_tracker import PendingStep, StepTracker
from .stop_tracker import StopTracker

TICK, SLOW_TICK = 0.1, 0.2


class Machine:
    """`phases` are the names and sealed functions (None if built in) of those after `launch`.

    Tickets are the driver's ids for its requests, from 0 up. Our own steps count down from -1.
    """

    def __init__(
        self,
        world_size: int,
        timeouts: Timeouts,
        settings: m.GroupSettings,
        phases: Sequence[tuple[str, m.Payload]],
    ) -> None:
        self.state: State = "starting"
        self.timings: dict[str, float] = {}
        self.members = Members(world_size)
        #: The driver empties this after each input.
        self.commands: deque[Command] = deque()
        self.finished = False
        self._out = out = self.commands.append
        self._timeouts, self._settings, self._phases = timeouts, settings, deque(phases)
        self._phase = "launch"
        self._ids = itertools.count(-1, -1)
        self._steps = StepTracker(world_size)
        self._inspector = Inspector(self.members, out)
        self._drain = Drain(self.members, self._steps, out)
        self._drains: dict[int, Callable[[float], None]] = {}
        self._monitor = HangMonitor(
            timeouts.deadlock, self.members, self._steps, self._inspector, out, self._deadlocked
        )
        self._window: FailureWindow | None = None
        self._exits = ExitWaiter(out)
        self._unlaunched: set[int] = set()
        self._store: m.Address | None = None
        self._any_hosted = False
        self._stopped = StopTracker(self.members, timeouts.heartbeat)
        self._close_by = math.inf
        self._grace = timeouts.grace
        #: Once killing has begun: its deadline, the hosts that have swept, and their survivors.
        self._sweep_by: float | None = None
        self._swept: set[int] = set()
        self._survivors: list[int] = []

    @property
    def phase(self) -> str:
        if self._phase != "idle":
            return self._phase
        return "drain" if self._drain.active else "call" if self._steps.jobs else "idle"

    @property
    def pace(self) -> float:
        return SLOW_TICK if self.phase == "idle" else TICK

    @property
    def wake_at(self) -> float:
        if self._sweep_by is not None:
            return self._sweep_by
        return min((self._window or self._drain).wake_at, self._inspector.wake_at)

    @property
    def _healthy(self) -> bool:
        return self._window is None and self._sweep_by is None

    # The caller's requests

    def start(self, now: float) -> None:
        """The launch phase's clock starts here, before there are hosts to send its step to."""
        self._out(Emit("phase_started", "launch"))
        step = Step(next(self._ids), Action.SETUP, "launch")
        self._steps.add(PendingStep(step, self.members.everyone, self._limit("launch"), now), now)

    def placing(self, note: str) -> None:
        """The launcher says what it is waiting for."""
        self._monitor.note = note
        if note and self._healthy:
            self._out(Emit("waiting", "launch", None, note))

    def notice(self, message: str) -> None:
        """The launcher has news that is no failure."""
        if self._healthy:
            self._out(Emit("notice", self.phase, None, message))

    def placed(self, now: float, hosts: Sequence[tuple[str, m.Launch]]) -> None:
        if not self._healthy:
            return
        self._monitor.note = ""
        self.members.slot(now, [(name, tuple(s.rank for s in plan.slots)) for name, plan in hosts])
        self._unlaunched = set(range(len(hosts)))
        self._any_hosted = any(slot.hosted for _, plan in hosts for slot in plan.slots)
        for index, (_, plan) in enumerate(hosts):
            self._exits.expect(slot.rank for slot in plan.slots if not slot.hosted)
            self._out(Send((index,), plan))

    def launch_overdue(self, now: float) -> bool:
        """Whether the next tick will end the launch, so that the launcher can say why first."""
        job = self._steps.jobs.get(-1)
        return job is not None and self._healthy and now - job.progressed >= job.limit

    def submit(self, now: float, step: Step, limit: float) -> None:
        """A call, whose id is its ticket. Once closing has begun it is never run."""
        if self.state == "ready" and self._healthy:
            self._dispatch(now, step, limit)
            if self._drain.active:
                self._drain.restart(now)

    def inspect(self, now: float, request_id: int) -> None:
        if self._healthy:
            self._inspector.ask(
                now,
                m.Depth.LIVE,
                lambda _, round: self._out(Resolve(request_id, round.evidence, {})),
            )

    def drain(self, now: float, request_id: int) -> None:
        if self.state != "starting" and self._healthy:
            self._drains[request_id] = then = partial(self._drained, request_id)
            self._drain.wait(now, now + self._timeouts.drain, then)

    def cancel_drain(self, now: float, request_id: int) -> None:
        """Nobody waits for it any more, so its deadline must not end the group."""
        if self._healthy and (then := self._drains.get(request_id)):
            self._drain.withdraw(now, then)
            then(now)

    def _drained(self, request_id: int, now: float) -> None:
        del self._drains[request_id]
        self._out(Resolve(request_id, {}, {}))

    def close(self, now: float) -> None:
        if self.state == "starting":
            self.abort(now, "closed while starting")
        elif self.state == "ready" and self._healthy:
            self.state, self._phase = "draining", "drain"
            self._out(Emit("draining", "drain"))
            self._drain.wait(now, now + self._timeouts.drain, self._close_workers)

    def abort(self, now: float, reason: str) -> None:
        """An inquest that has begun goes on: it is short, and knows a better cause."""
        if self._healthy:
            stage = self._stage()
            summary = shorten(f"aborted {stage.where}: {reason}", 500)
            self._fail_group(now, Cause(FailureKind.ABORTED, stage.phase, (), summary))

    def hasten(self, _now: float) -> None:
        """The caller will not wait for `Timeouts.grace`."""
        self._grace = 0.0
        if self._sweep_by is not None and not self.finished:
            self._out(Send(self.members.hosts_of(), m.Kill(0.0, clean=False)))

    def fail(self, now: float, verdict: Verdict) -> None:
        """The launcher could not place or reach the group."""
        if self._sweep_by is None:
            self._fail_group(now, blame.from_verdict(verdict, self._stage(), self.members))

    def caller_failed(self, now: float, rank: int, error: RankError) -> None:
        """The caller, which is this rank, lost a peer in a collective of its own."""
        if self._sweep_by is None:
            self._hear(now, m.Failed(rank, None, error))

    # What hosts say

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        if host not in self.members.heard or self.finished:
            return
        self.members.heard[host] = now
        if self._sweep_by is not None:
            if isinstance(message, m.Swept):
                self._swept.add(host)
                self._survivors += message.survivors
                self._forget(host)
            return
        match message:
            case m.Done():
                self._done(now, message)
            case m.Failed() if message.recovery:
                self._set_back(now, message)
            case m.Exited() if message.rank in self.members.left:
                self._exits.exited(message)
                self._sweep_if_exited(now)
            case m.Exited() if message.status == 0 and self._runs(message.rank, Action.SCRIPT):
                self._exits.exited(message)
                self._done(now, m.Done(message.rank, 0))
            case m.Failed() | m.Exited():
                self._hear(now, message)
            case m.Progress():
                self._progress(now, message)
            case m.Notice():
                self._out(Emit("notice", self.phase, message.rank, message.message))
            case m.Heartbeat():
                self._stopped.hear(now, host, message)
            case m.Launched():
                self._launched(now, host, message)
            case m.Inspected():
                self._inspector.receive(now, host, message)
            case m.Counted() if self._healthy:
                self._drain.receive(now, message)
            case m.HostFailed():
                name = self.members.host_names[host]
                self._fail_group(now, blame.from_host(message, name, self._stage()))

    def lost(self, now: float, host: int, why: str) -> None:
        if host in self.members.heard and not self.finished:
            if self._sweep_by is None:
                self._fail_group(now, silent_host(self.members, host, self._stage(), why))
            self._forget(host)

    def tick(self, now: float) -> None:
        heartbeat = self._timeouts.heartbeat
        for host in [host for host, at in self.members.heard.items() if now - at > heartbeat]:
            self.lost(now, host, f"silent for {heartbeat:g} s (Timeouts.heartbeat)")
        if self._sweep_by is None:
            self._inspector.tick(now)
        if self._sweep_by is not None:
            if now >= self._sweep_by:
                self._finish()
        elif self._window:
            self._window.tick(now)
        elif not self._judge_deadlines(now):
            self._drain.tick(now)
            self._monitor.tick(now)
            self._sweep_if_exited(now)

    # Steps

    def _limit(self, phase: str) -> float:
        return self._timeouts.for_phase(phase)

    def _runs(self, rank: int, action: Action) -> bool:
        job = self._steps.current(rank)
        return job is not None and job.action == action

    def _dispatch(self, now: float, step: Step, limit: float) -> None:
        self._steps.add(PendingStep(step, step.ranks or self.members.everyone, limit, now), now)
        self._out(Send(self.members.hosts_of(step.ranks), step))

    def _launched(self, now: float, host: int, launched: m.Launched) -> None:
        self.members.pids.update(launched.pids)
        self._store = self._store or launched.store
        self._unlaunched.discard(host)
        if not self._unlaunched and self._store and self._healthy:
            hosts = self.members.hosts_of()
            setup = m.Setup(self._settings, self._store, len(hosts), self._any_hosted)
            self._out(Send(hosts, Step(-1, Action.SETUP, "launch", setup)))

    def _progress(self, now: float, progress: m.Progress) -> None:
        self.members.progress[progress.rank] = progress.message
        if job := self._steps.current(progress.rank):
            job.progressed = now
        self._out(Emit("progress", self.phase, progress.rank, progress.message))

    def _done(self, now: float, done: m.Done) -> None:
        job = self._steps.answer(done.rank, now)
        job.values[done.rank] = done.value
        if done.comm:
            job.comms[done.rank] = done.comm
        if done.exhausted:
            job.exhausted += (done.rank,)
        if self.state == "starting":
            self.members.seconds.setdefault(job.name, {})[done.rank] = now - job.began
        elif job.action in (Action.SCRIPT, Action.LEAVE):
            self.members.left[done.rank] = None
        self._answered(now, job, done.rank)

    def _set_back(self, now: float, failed: m.Failed) -> None:
        job = self._steps.answer(failed.rank, now, pause=True)
        job.errors[failed.rank] = failed.error
        if failed.comm:
            job.comms[failed.rank] = failed.comm
        if failed.recovery == m.Recovery.SKIPPED:
            job.skipped += (failed.rank,)
        elif failed.recovery == m.Recovery.UNANIMOUS:
            job.tentative[failed.rank] = now
        self._answered(now, job, failed.rank)

    def _answered(self, now: float, job: PendingStep, rank: int) -> None:
        if self._window:
            self._window.finished(now, rank)
        if job.tentative and (self._window or recovery.disagree(job)):
            self._give_up(now, job)
            return
        if job.waiting:
            return
        if (job.errors or job.exhausted) and recovery.half_done(job):
            self._fail_group(now, unrecovered(job, self._stage(job), self.members))
            return
        self._steps.retire(job, now)
        if job.is_call:
            if job.errors:
                self._out(Send(self.members.hosts_of(job.errors), m.Resume(tuple(job.errors))))
            self._out(Resolve(job.id, job.values, job.errors, job.exhausted))
            if self._drain.active and self._healthy:
                self._drain.restart(now)
        elif self._healthy:
            self._pass_barrier(now, job)

    def _pass_barrier(self, now: float, job: PendingStep) -> None:
        if job.action in (Action.CLOSE, Action.JOIN):
            # A worker's close, or a thread, may have sent messages of its own.
            following = Action.JOIN if any(job.values.values()) else Action.LEAVE
            self._drain.wait(now, self._close_by, partial(self._last_step, following))
        elif job.action == Action.LEAVE:
            self._await_exits(now)
        elif verdict := preflight.objection(job.name, job.values, self._settings.share_gpus):
            self.fail(now, verdict)
        else:
            if job.name == "device" and (shared := preflight.shared_gpu(job.values)):
                text = f"{shared.summary}, so NCCL joins ranks by sockets, which is slow"
                self._out(Emit("notice", job.name, None, text))
            self.members.results[job.name] = job.values if job.name != "preflight" else {}
            self.timings[job.name] = took = now - job.began
            self._out(Emit("phase_finished", job.name, None, f"{took:.3f} s"))
            self._next_phase(now)

    def _next_phase(self, now: float) -> None:
        if not self._phases:
            self.state, self._phase = "ready", "idle"
            self._out(Emit("ready", "idle"))
            return
        self._phase, payload = self._phases.popleft()
        self._out(Emit("phase_started", self._phase))
        step = Step(next(self._ids), Action.PHASE, self._phase, payload)
        self._dispatch(now, step, self._limit(self._phase))

    def _close_workers(self, now: float) -> None:
        self._phase, self._close_by = "close", now + self._timeouts.drain
        self._last_step(Action.CLOSE, now)

    def _last_step(self, action: Action, now: float) -> None:
        if self.members.left:  # A script's ranks have left already.
            self._await_exits(now)
        else:
            left = self._close_by - now
            if action == Action.JOIN:  # Threads may take all of it, and the close then goes on.
                self._close_by += RESERVE
            self._dispatch(now, Step(next(self._ids), action, "close", left), math.inf)

    def _await_exits(self, now: float) -> None:
        self._exits.begin(now, self._close_by)
        self._close_by = math.inf
        self._sweep_if_exited(now)

    def _sweep_if_exited(self, now: float) -> None:
        if self._healthy and self._exits.are_over(now):
            self._kill(now, clean=True)

    # Failure

    def _stage(self, job: PendingStep | None = None) -> Stage:
        if self.state == "starting":
            return Stage(self._phase, f"in phase {self._phase!r}")
        if job is None and self.phase == "call":
            job = next(iter(self._steps.jobs.values()))
        if job is not None and job.is_call:
            return Stage("call", f"in call {shorten(job.name, 60)!r}")
        where = {"idle": "while idle", "drain": "during the drain", "close": "while closing"}
        return Stage(self.phase, where[self.phase])

    def _open_window(self, now: float, stage: Stage) -> FailureWindow:
        self._window = self._window or FailureWindow(
            now, stage, self.members, self._steps, self._inspector, self._fail_group
        )
        return self._window

    def _hear(self, now: float, report: Report) -> None:
        stage = self._stage(self._steps.current(report.rank))
        self._open_window(now, stage).hear(now, report, stage)

    def _give_up(self, now: float, job: PendingStep) -> None:
        """Not every rank raises the call's tentative errors, so they are failures after all."""
        stage = self._stage(job)
        for rank in job.tentative:
            report = m.Failed(rank, job.id, job.errors[rank])
            self._open_window(now, stage).hear(now, report, stage)

    def _stuck(self, now: float, stage: Stage, verdict: Verdict) -> None:
        if self._healthy:
            self._open_window(now, stage).stuck(now, lambda _: verdict)

    def _deadlocked(self, now: float, job: PendingStep, verdict: Verdict) -> None:
        if job.tentative:
            self._give_up(now, job)
        else:
            self._stuck(now, self._stage(job), verdict)

    def _judge_deadlines(self, now: float) -> bool:
        """Whether one was missed."""
        limit, running = self._timeouts.drain, self._steps.running.values()
        late = next((job for job in running if now - job.progressed >= job.limit), None)
        helper = self._stopped.helper(overdue=late is not None)
        if verdict := self._stopped.ranks():
            self._stuck(now, self._stage(), verdict)
        elif helper and self.state == "starting":  # A running group may never need it again.
            self.fail(now, helper)
        elif job := next((job for job in running if recovery.is_overdue(job, now)), None):
            self._give_up(now, job)
        elif job := late:
            setting = "Timeouts.call" if job.is_call else f"Timeouts.phases[{job.name!r}]"
            summary = f"no progress for {job.limit:g} s"
            summary += f", and {helper.summary}" if helper else ""
            window = self._open_window(now, self._stage(job))
            window.overdue(now, job, summary, f"{setting} or call ctx.progress()")
        elif now >= min(self._drain.deadline, self._close_by):
            if job := next(iter(self._steps.jobs.values()), None):
                summary = f"{job.name!r} was still running after {limit:g} s"
                self._open_window(now, self._stage()).overdue(now, job, summary, "Timeouts.drain")
            else:
                self._stuck(now, self._stage(), self._drain.unfinished(now, limit))
        return not self._healthy

    def _fail_group(self, now: float, cause: Cause) -> None:
        if self._sweep_by is None:
            self.state, self._phase = "failed", cause.phase
            self._out(Fail(cause))
            self._kill(now, clean=False)

    def _kill(self, now: float, *, clean: bool) -> None:
        grace = 0.0 if clean else self._grace
        self._sweep_by = now + grace + m.REAP_LIMIT + 2
        self._out(Send(self.members.hosts_of(), m.Kill(grace, clean)))
        if not self.members.heard:
            self._finish()

    def _forget(self, host: int) -> None:
        self.members.heard.pop(host, None)
        if not self.members.heard:
            self._finish()

    def _finish(self) -> None:
        if not self.finished:
            self.finished = True
            self.state = "failed" if self.state == "failed" else "closed"
            hosts = range(len(self.members.host_names))
            self._out(
                Finish(tuple(self._survivors), tuple(h for h in hosts if h not in self._swept))
            )
