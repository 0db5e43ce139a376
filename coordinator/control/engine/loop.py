"""Runs one group's state machine on a thread of its own, and does its I/O."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Callable, Collection
from functools import partial
from threading import TIMEOUT_MAX
from typing import Any

import anyio

from ...diagnosis.evidence import Verdict
from ...diagnosis.report.activity import Activity
from ...diagnosis.report.inspection import Inspection
from ...model.errors import CoordinatorError, Eviction, FailureKind, GroupError
from ...model.status import EventKind, State, Status
from ...protocol.commands import Emit, Fail, Finish, Parked, Resolve, Send
from ...protocol.machine import SLOW_TICK, Machine
from ...protocol.messages import QUERY_LIMIT, Done, FlushOutput, Output, Query, Resume
from ...protocol.states.base import MachineState
from ...system.clock import AwakeClock
from ...system.executors import SerialExecutor, call_soon, in_thread, on_exit, on_loop_error, wake
from ...system.limits import require_descriptors
from ...system.threads import daemon_thread
from ...wire.exceptions import rebuild
from ...wire.failure import group_error, verdict_on
from ...wire.large_payloads import MemfdCache
from .connections import AgentConnections
from .events import EventDispatcher
from .pending import OnAnswer, PendingRequests
from .plan import StartPlan
from .printer import OutputPrinter, say
from .queries import QueryHandler

#: Gives a request to the machine: takes its current state, the time and the request's id.
MachineInput = Callable[[MachineState, float, int], object]
_REBUILD_LIMIT = 5.0
_FLUSH_LIMIT = 1.0
_open: set["CoordinatorLoop"] = set()


class CoordinatorLoop:
    """`request`, `status` and the public attributes are for any thread."""

    def __init__(self, plan: StartPlan, printer: OutputPrinter | None = None) -> None:
        self.plan = plan
        self.error: GroupError | None = None
        #: Whether the error has reached the user's code.
        self.seen = False
        self.closing = False
        #: Completes the futures of `submit`, whose callbacks are the user's code.
        self.results = SerialExecutor("results")
        spec = plan.spec
        self._machine = Machine(spec.world_size, spec.timeouts, plan.settings, plan.phases)
        self._state: State = "starting"
        self._events = EventDispatcher(plan)
        self._printer = printer or OutputPrinter()
        self._clock = AwakeClock(SLOW_TICK)
        self.pending, self.memfd_cache = PendingRequests(), MemfdCache()
        self._machine.is_awaited = self.pending.is_awaited
        self.hosts = AgentConnections(plan, self._clock, self._receive, self._lost)
        #: A request is kept until it is answered, since its arguments may be shared with the ranks.
        self._inputs: dict[int, MachineInput] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._pid = os.getpid()
        self.thread = daemon_thread("loop", self._run)
        self._queries = QueryHandler(self._activity, self.inspect, plan.owner)
        #: For a supervisor. They are called on the coordinator's thread, and must not block.
        self.on_parked: Callable[[], None] = lambda: None
        self.on_failure: Callable[[], None] = lambda: None
        self._cause: Verdict | None = None
        self._finish = Finish((), ())
        self._failed, self._finished = asyncio.Event(), asyncio.Event()

    # From the caller's threads

    def begin(self, on_ready: OnAnswer) -> None:
        self._ready = self.pending.add(on_ready)
        try:
            with contextlib.ExitStack() as on_error:
                require_descriptors(3)
                self._loop = asyncio.SelectorEventLoop()
                on_error.callback(self._loop.close)
                on_loop_error(self._loop, self._fail)
                self.thread.start()
                on_error.pop_all()
        except (OSError, RuntimeError) as error:  # The caller is out of descriptors or threads.
            self._crashed(error)
            self.pending.end_all()
            self._events.executor.close(_FLUSH_LIMIT)

    @property
    def running(self) -> bool:
        return self.thread.ident is not None

    def request(self, feed: MachineInput | None, on_answer: OnAnswer | None) -> int:
        """With nothing to feed to the machine, `on_answer` just waits for the group's end."""
        if os.getpid() != self._pid:
            raise CoordinatorError("a group can't be used in a fork of the process that started it")
        if feed is None:
            return self.pending.add(on_answer)
        return self.pending.add(on_answer, lambda id: call_soon(self._loop, self._feed, feed, id))

    def aborting(self, reason: str) -> Callable[[OnAnswer | None], int]:
        return partial(self.request, lambda state, now, _: state.abort(now, reason))

    def forget(self, id: int | None) -> None:
        """Nobody waits for this request any more."""
        if id is not None and self.running:
            self.pending.forget(id)
            call_soon(self._loop, self._step, lambda t: self._machine.current.cancel_drain(t, id))

    def skip_grace(self) -> None:
        call_soon(self._loop, self._step, lambda now: self._machine.current.skip_grace(now))

    def stop(self, signal: int) -> None:
        """Aborts for this signal, which the ranks get too. The error says where each one was."""
        self._tell(lambda now: self._machine.current.stop(now, signal))

    def forward(self, signal: int) -> None:
        self._tell(lambda now: self._machine.current.forward(now, signal))

    def park_before(self, phase: str | None) -> None:
        """Has the start wait ahead of that phase until `resume`. Call it before `begin`."""
        self._machine.park_before = phase

    def resume(self) -> None:
        self._tell(lambda now: self._machine.current.resume(now))

    def close(self) -> None:
        self.closing = True
        self._tell(lambda now: self._machine.current.close(now))

    def dismiss(self) -> None:
        self.closing = True
        self._tell(lambda now: self._machine.current.dismiss(now))

    def announce(self, kind: EventKind, message: str) -> None:
        self._tell(lambda _: self._machine.out(Emit(kind, self._machine.phase, None, message)))

    def unanswered(self) -> Collection[int]:
        """Once the group has failed: the requests that its ranks were sent, and did not answer."""
        return self._machine.steps.pending

    def _tell(self, news: Callable[[float], None]) -> None:
        if self.running:
            call_soon(self._loop, self._step, news)

    def status(self) -> Status:
        machine, plan = self._machine, self.plan
        paths = machine.members.results.get("custom_all_reduce", {}).values()
        path, reason = max(paths, key=lambda each: each[1] is not None, default=(None, None))
        phases = ("launch", *(name for name, _ in plan.phases))
        ranks, timings = machine.members.statuses(), dict(machine.timings)
        group, state, dropped = plan.settings.group, self._state, self._printer.counts.dropped
        slow = {each.rank: each.share for each in machine.judge.stragglers}
        rest = path, reason, dropped, slow, machine.parked, machine.members.all_reduce_share()
        return Status(group, state, machine.phase, self.error, ranks, phases, timings, *rest)

    async def inspect(self, whole_log: bool = False) -> Inspection:
        """On any loop, and in any state. Where no rank can be asked, it has no evidence."""
        loop = asyncio.get_running_loop()
        answered: asyncio.Future[Resolve | None] = loop.create_future()
        if self.running and not self.error:
            feed: MachineInput = lambda state, now, id: state.inspect(now, id, whole_log)  # noqa: E731
            request_id = self.request(feed, partial(wake, loop, answered))
            try:
                await asyncio.wait([answered], timeout=QUERY_LIMIT - 0.5)
            finally:
                self.pending.forget(request_id)
        if answered.done() and (reply := answered.result()) and reply.inspection:
            on_standby = self.plan.lease.role == "standby"
            return reply.inspection._on_standby() if on_standby else reply.inspection
        status = self.status()
        bare = Activity(status.group, status.state, status.phase, len(status.ranks))
        placed = [each for each in status.ranks if each.host and each.pid]
        bare = bare._replace(
            hosts={each.rank: str(each.host) for each in placed},
            pids={each.rank: each.pid or 0 for each in placed},
        )
        return Inspection({}, bare._replace(note=self.error.summary if self.error else ""))

    # On the coordinator's thread

    def _activity(self) -> Activity:
        known = self._machine.activity(self._clock())._replace(
            standby=self.plan.lease.role == "standby"
        )
        return known._replace(note=self.error.summary) if self.error else known

    def _run(self) -> None:
        _open.add(self)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                try:
                    self._machine.start(self._clock())
                    runner.run(self._main())
                finally:
                    self.pending.stop_forwarding()
        except BaseException as error:
            self._crashed(error)
        finally:
            _open.discard(self)
            self._inputs.clear()
            self.memfd_cache.close()
            self.pending.end_all()
            self.results.close()
            self._events.executor.close()

    def _crashed(self, error: BaseException) -> None:
        if self.error is None:
            found = verdict_on(error)
            summary = f"the coordinator could not run: {found.summary}"
            self._set_error(
                Verdict(found.kind, (), summary, hints=found.hints, phase=self._machine.phase)
            )
            assert self.error
            self.error.__cause__ = error
            with contextlib.suppress(RuntimeError):  # There may be no thread to deliver it on.
                self._events.record(Emit("failed", self.error.phase, None, summary), self.error)

    async def _main(self) -> None:
        try:
            self.plan.lease.head_start()  # The first task group imports anyio's backend.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._launch)
                tasks.start_soon(self._queries.serve, self.plan.settings.group)
                if self.plan.owner is not None:
                    tasks.start_soon(self._watch_owner, self.plan.owner)
                announcing = asyncio.create_task(self._announce_failure())
                self._tick()
                await self._finished.wait()
                tasks.cancel_scope.cancel()
        finally:
            await self._release()
        if self.error:
            await announcing
        else:
            self._state = "closed"
            self._events.record(Emit("closed", "close"))
        limit = _FLUSH_LIMIT if self.error else min(self.plan.spec.timeouts.drain, 10)
        self._printer.flush(limit, patient=not self.error)
        self._events.executor.close(_FLUSH_LIMIT)

    async def _launch(self) -> None:
        plan, lease, machine = self.plan, self.plan.lease, self._machine
        lease.notify = lambda text: self._step(machine.current.notice, text)
        try:
            await lease.acquire(lambda note: self._step(machine.current.placing, note))
            await self.hosts.connect()
            hosts = [(host.name, plan.launch(i, host)) for i, host in enumerate(lease.hosts)]
            self._step(self._machine.placed, hosts)
            for index in self.hosts.closed():  # Lost before the machine knew of them.
                self._lost(index)
            if plan.spec.driver_rank is not None:
                await self.hosts.host_rank(plan.spec.driver_rank)
            await lease.attach()
            await lease.watch()
        except Eviction as eviction:
            self._step(machine.current.stop, eviction.signal, verdict_on(eviction))
        except Exception as error:
            self._fail(error)

    async def _watch_owner(self, pid: int) -> None:
        def abort() -> None:
            self._step(self._machine.current.abort, f"its owner, process {pid}, has ended")

        with on_exit(pid, abort):
            await self._finished.wait()

    def _fail(self, error: BaseException) -> None:
        self._step(self._machine.current.fail, verdict_on(error))

    async def _announce_failure(self) -> None:
        await self._failed.wait()
        cause, error = self._cause, self.error
        assert cause and error
        if cause.error:
            with anyio.move_on_after(_REBUILD_LIMIT):
                error.__cause__ = await in_thread("unpickle", partial(rebuild, cause.error))
        rank = cause.ranks[0] if cause.ranks else None
        self._events.record(Emit("failed", cause.phase, rank, error.summary), error)

    async def _release(self) -> None:
        machine, finish = self._machine, self._finish
        swept = machine.members.host_names and machine.finished and not finish.survivors
        broken = finish.broken if swept else None
        stragglers = await self.hosts.release(failed=self.error is not None, broken=broken)
        if survivors := tuple(sorted({*finish.survivors, *stragglers})):
            if self.error is None:
                summary = "timeout while closing: processes outlived SIGKILL"
                self._set_error(Verdict(FailureKind.TIMEOUT, (), summary, phase="close"))
            assert self.error
            self.error.survivors = survivors

    def _feed(self, feed: MachineInput, request_id: int) -> None:
        self._inputs[request_id] = feed
        feed(self._machine.current, self._clock(), request_id)
        self._run_commands()

    def _step(self, method: Callable[..., object], *args: object) -> None:
        method(self._clock(), *args)
        self._run_commands()

    def _receive(self, host: int, batch: list[Any]) -> None:
        now, receive = self._clock(), self._machine.receive
        for message in batch:
            if type(message) is tuple:
                receive(now, host, Done._make(message))
            elif type(message) is Output:
                self._printer.show(message)
            elif type(message) is FlushOutput:
                resume = Send((host,), Resume((message.rank,)))
                self._printer.after_printing(
                    partial(call_soon, self._loop, self.hosts.send, resume)
                )
            elif type(message) is Query:
                self._queries.relay(host, message, self.hosts.send)
            else:
                receive(now, host, message)
        self._run_commands()

    def _lost(self, host: int) -> None:
        self._step(self._machine.lost, host, "its agent died or closed the connection")

    def _tick(self) -> None:
        now = self._clock()
        self._arm(now, now + self._machine.pace)
        speaking = self.hosts.poll()  # Read what has arrived before judging.
        now = self._clock()
        for host in speaking:
            self._machine.members.hear(now, host)
        if self._machine.current.launch_overdue(now) and (why := self.plan.lease.overdue()):
            self._fail(why)
        self._machine.tick(now)
        self._run_commands()

    def _arm(self, now: float, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = self._loop.call_later(at - now, self._tick), at

    def _run_commands(self) -> None:
        machine = self._machine
        while machine.commands:
            match command := machine.commands.popleft():
                case Send():
                    self.hosts.send(command)
                case Resolve():
                    self._resolve(command)
                case Emit():
                    self._emit(command)
                case Parked():
                    self.on_parked()
                case Fail():
                    self._set_error(command.cause)
                case Finish():
                    self._finish = command
                    self._finished.set()
        if not machine.finished and (at := machine.current.wake_at) < self._timer_at:
            self._arm(self._clock(), at)

    def _resolve(self, answer: Resolve) -> None:
        self._inputs.pop(answer.request_id, None)
        self.pending.answer(answer.request_id, answer)

    def _emit(self, emit: Emit) -> None:
        self.plan.lease.observe(emit)
        self._events.record(emit)
        if (emit.kind, emit.phase) == ("notice", "close") and self.plan.on_event is None:
            # Work may be lost, and nobody listens.
            self._events.executor.put(partial(say, f"[coordinator] {emit.message}"))
        elif emit.kind == "draining":
            self._state = "draining"
        elif emit.kind == "ready":
            self._state = "ready"
            # The start returns once `on_event` has seen it all, unless `on_event` is stuck.
            ready = partial(self._resolve, Resolve(self._ready, {}, {}))
            self._loop.call_later(_FLUSH_LIMIT, ready)
            self._events.executor.put(partial(call_soon, self._loop, ready))

    def _set_error(self, cause: Verdict) -> None:
        self._cause, self.error = cause, group_error(cause, self.plan.settings.group)
        self._state = "failed"
        self._failed.set()
        self.plan.lease.observe(self.error)
        self.on_failure()


@atexit.register
def _abort_open_groups() -> None:
    """The keeper would sweep up anyway, but only after the caller has been seen to exit."""
    ours = [coordinator for coordinator in list(_open) if coordinator._pid == os.getpid()]
    for coordinator in ours:
        coordinator.aborting("the caller is exiting")(None)
    for coordinator in ours:
        # A grace is finite, but may be longer than a lock can wait.
        coordinator.thread.join(min(coordinator.plan.spec.timeouts.grace + 10, TIMEOUT_MAX))
