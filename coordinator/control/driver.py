"""Runs one group's state machine on a thread of its own, and does its I/O."""

import asyncio
import atexit
import contextlib
import importlib
import itertools
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from ..launchers.base import Host
from ..protocol.commands import Cause, Condemn, Emit, Finish, Resolve, Send
from ..protocol.errors import CoordinatorError, Diagnosis, FailureKind, GroupError
from ..protocol.machine import TICK, Machine
from ..protocol.messages import Output, Step
from ..protocol.status import State, Status
from ..protocol.verdict import Verdict
from ..wire.auth import dial
from ..wire.channel import Channel
from ..wire.exceptions import capture, rebuild
from ..wire.frames import encode
from .clock import AwakeClock
from .courier import Courier, in_thread
from .failure import group_error
from .journal import Journal
from .plan import Plan
from .printer import Printer

if TYPE_CHECKING:
    from ..rank.hosted import Hosted

#: Gets the answer, or None if the group ended first. Runs on the coordinator's thread.
Sink = Callable[[Resolve | None], None]
#: Gives a request to the machine: takes the machine, the time and the request's ticket.
Act = Callable[[Machine, float, int], object]
_DIAL_SLACK = 10.0
_REBUILD_LIMIT = 5.0
_FLUSH_LIMIT = 1.0
_open: set["Driver"] = set()


class Driver:
    """`request`, `forget`, `status` and the public attributes are for any thread."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.error: GroupError | None = None
        #: Whether the error has reached the user's code.
        self.seen = False
        self.closing = self.over = False
        self.hosted: Hosted | None = None
        #: Completes the futures of `submit`, whose callbacks are the user's code.
        self.results = Courier("results")
        self._machine = Machine(
            plan.spec.world_size, plan.spec.timeouts, plan.settings, plan.phases
        )
        self._state: State = "starting"
        self._journal, self._printer = Journal(plan.settings.group, plan.on_event), Printer()
        self._clock = AwakeClock()
        self._lock = threading.RLock()  # A stream's finaliser may interrupt its holder.
        self._tickets = itertools.count()
        self._sinks: dict[int, Sink] = {}
        #: A request is kept until it is answered, since its arguments may be lent to the ranks.
        self._acts: dict[int, Act] = {}
        self._channels: dict[int, Channel] = {}
        self._lifelines: list[Channel] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._pid = os.getpid()
        self.thread = threading.Thread(target=self._run, name="coordinator", daemon=True)
        self._cause: Cause | None = None
        self._finish = Finish((), ())
        self._condemned, self._finished = asyncio.Event(), asyncio.Event()

    # From the caller's threads

    def begin(self, on_ready: Sink) -> None:
        self._ready = next(self._tickets)
        self._sinks[self._ready] = on_ready
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._broke)
        self.thread.start()

    @property
    def running(self) -> bool:
        return self.thread.ident is not None

    def request(self, act: Act | None, sink: Sink | None) -> int:
        """Without an `act`, the sink just waits for the group's end."""
        if os.getpid() != self._pid:
            raise CoordinatorError("a group can't be used in a fork of the process that started it")
        with self._lock:  # Tickets reach the loop in order, and none slips in after the end.
            ticket = next(self._tickets)
            if not self.over:
                if sink:
                    self._sinks[ticket] = sink
                if act:
                    self._loop.call_soon_threadsafe(self._act, act, ticket)
                return ticket
        if sink:
            sink(None)
        return ticket

    def forget(self, ticket: int) -> None:
        with self._lock:
            self._sinks.pop(ticket, None)

    def status(self) -> Status:
        machine, plan = self._machine, self.plan
        paths = machine.roster.results.get("custom_all_reduce", {}).values()
        path, reason = max(paths, key=lambda each: each[1] is not None, default=(None, None))
        return Status(
            plan.settings.group,
            self._state,
            machine.phase,
            self.error,
            machine.roster.statuses(),
            ("launch", *(name for name, _ in plan.phases)),
            dict(machine.timings),
            path,
            reason,
            self._printer.dropped,
        )

    # On the coordinator's thread

    def _run(self) -> None:
        _open.add(self)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                try:
                    self._machine.start(self._clock())
                    runner.run(self._main())
                finally:
                    with self._lock:
                        self.over = True
        except BaseException as error:
            self.error = self.error or GroupError(f"the coordinator failed: {error!r}")
            self.error.__context__, self._state = error, "failed"
        finally:
            _open.discard(self)
            self._acts.clear()
            with self._lock:
                sinks, self._sinks = self._sinks, {}
            for sink in sinks.values():
                sink(None)
            self.results.close()

    async def _main(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._launch)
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
            self._journal.record(Emit("closed", "close"))
        self._printer.close(_FLUSH_LIMIT if self.error else min(self.plan.spec.timeouts.drain, 10))
        self._journal.courier.close(_FLUSH_LIMIT)

    async def _launch(self) -> None:
        plan, lease = self.plan, self.plan.lease
        try:
            await lease.acquire(partial(self._step, lambda _, note: self._machine.placing(note)))
            async with anyio.create_task_group() as tasks:
                for index, host in enumerate(lease.hosts):
                    tasks.start_soon(self._connect, index, host)
            hosts = [(host.name, plan.launch(i, host)) for i, host in enumerate(lease.hosts)]
            self._step(self._machine.placed, hosts)
            for index, channel in self._channels.items():
                if channel.closed:
                    self._lost(index)
            if plan.spec.driver_rank is not None:
                await self._host_rank(plan.spec.driver_rank)
            await lease.attach()
            await lease.watch()
        except Exception as error:
            self._fail(error)

    async def _connect(self, index: int, host: Host) -> None:
        group, heartbeat = self.plan.settings.group, self.plan.spec.timeouts.heartbeat
        receive, lost = partial(self._receive, index), partial(self._lost, index)
        self._channels[index] = Channel(await self._dial(host), receive, lost)
        self._channels[index].send(("group", group))
        if not isinstance(host.endpoint, bytes):
            self._lifelines.append(
                line := Channel(await self._dial(host), lambda _: None, lambda: None)
            )
            line.send(("lifeline", group, heartbeat))

    async def _dial(self, host: Host) -> Any:
        limit = self.plan.spec.timeouts.heartbeat + _DIAL_SLACK
        deadline, attempt = (
            self._clock() + limit,
            asyncio.create_task(dial(host.endpoint, host.secret)),
        )
        try:
            while not attempt.done():
                if self._clock() > deadline:
                    raise TimeoutError(f"no answer in {limit:g} s")
                await asyncio.wait([attempt], timeout=TICK)
            return attempt.result()
        except OSError as error:
            place = (
                "" if isinstance(host.endpoint, bytes) else " at {} port {}".format(*host.endpoint)
            )
            message = f"the caller can't reach the agent on {host.name}{place}: {error}"
            raise Diagnosis(message, FailureKind.UNREACHABLE, host.ranks) from error
        finally:
            attempt.cancel()
            attempt.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _host_rank(self, rank: int) -> None:
        host = next(host for host in self.plan.lease.hosts if rank in host.ranks)
        module = await in_thread(partial(importlib.import_module, "coordinator.rank.hosted"))
        with anyio.CancelScope(shield=True):  # It is bounded, and must not happen unnoticed.
            self.hosted = await in_thread(partial(module.attach, host.endpoint, host.secret, rank))

    def _fail(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Diagnosis):
            cause = capture(error.__cause__) if error.__cause__ else None
            verdict = Verdict(error.kind, error.ranks, str(error), error=cause)
        else:
            report = capture(error)
            summary = f"{report.type}: {report.message}"
            verdict = Verdict(FailureKind.EXCEPTION, (), summary, hints=report.notes, error=report)
        self._step(self._machine.fail, verdict)

    def _broke(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A bug of ours must end the group rather than leave it waiting."""
        self._fail(context.get("exception") or RuntimeError(context["message"]))

    async def _announce_failure(self) -> None:
        await self._condemned.wait()
        cause, error = self._cause, self.error
        assert cause and error
        if cause.error:
            with anyio.move_on_after(_REBUILD_LIMIT):
                error.__cause__ = await in_thread(partial(rebuild, cause.error))
        rank = cause.ranks[0] if cause.ranks else None
        self._journal.record(Emit("failed", cause.phase, rank, error.summary), error)

    async def _release(self) -> None:
        for channel in (*self._channels.values(), *self._lifelines):
            channel.close()
        lease, finish = self.plan.lease, self._finish
        trusted = (
            self._machine.roster.host_names and self._machine.finished and not finish.survivors
        )
        broken = [lease.hosts[i] for i in finish.broken] if trusted else list(lease.hosts)
        stragglers = await lease.release(failed=self.error is not None, broken=broken)
        if self.hosted:
            await in_thread(partial(self.hosted.wait_released, 5))
        if survivors := tuple(sorted({*finish.survivors, *stragglers})):
            if self.error is None:
                summary = "timeout while closing: processes outlived SIGKILL"
                self._condemn(Cause(FailureKind.TIMEOUT, "close", (), summary))
            assert self.error
            self.error.survivors = survivors

    def _act(self, act: Act, ticket: int) -> None:
        self._acts[ticket] = act
        act(self._machine, self._clock(), ticket)
        self._obey()

    def _step(self, method: Callable[..., object], *args: object) -> None:
        method(self._clock(), *args)
        self._obey()

    def _receive(self, host: int, batch: list[Any]) -> None:
        now, receive = self._clock(), self._machine.receive
        for message in batch:
            if type(message) is Output:
                self._printer.show(message)
                self._machine.roster.hear(now, host)
            else:
                receive(now, host, message)
        self._obey()

    def _lost(self, host: int) -> None:
        self._step(self._machine.lost, host, "its agent died or closed the connection")

    def _tick(self) -> None:
        now = self._clock()
        self._arm(now, now + TICK)
        for channel in list(self._channels.values()):  # Read what has arrived before judging.
            channel.poll()
        now = self._clock()
        if self._machine.launch_overdue(now) and (why := self.plan.lease.overdue()):
            self._fail(why)
        self._machine.tick(now)
        self._obey()

    def _arm(self, now: float, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = self._loop.call_later(at - now, self._tick), at

    def _obey(self) -> None:
        machine = self._machine
        while machine.commands:
            match command := machine.commands.popleft():
                case Send():
                    self._send(command)
                case Resolve():
                    self._resolve(command)
                case Emit():
                    self._emit(command)
                case Condemn():
                    self._condemn(command.cause)
                case Finish():
                    self._finish = command
                    self._finished.set()
        if not machine.finished and (at := machine.wake_at) < self._timer_at:
            self._arm(self._clock(), at)

    def _send(self, send: Send) -> None:
        message = send.message
        if type(message) is Step and message.each is not None:
            for host in send.hosts:
                ranks = self._machine.roster.host_ranks[host]
                each = {rank: message.each[rank] for rank in ranks if rank in message.each}
                self._channels[host].send(message._replace(each=each))
        else:
            frame = encode(message)
            for host in send.hosts:
                self._channels[host].send_frame(frame)

    def _resolve(self, answer: Resolve) -> None:
        self._acts.pop(answer.ticket, None)
        if sink := self._sinks.pop(answer.ticket, None):
            sink(answer)

    def _emit(self, emit: Emit) -> None:
        self._journal.record(emit)
        if emit.kind == "draining":
            self._state = "draining"
        elif emit.kind == "ready":
            self._state = "ready"
            # The start returns once `on_event` has seen it all, unless `on_event` is stuck.
            ready = partial(self._resolve, Resolve(self._ready, {}, {}))
            self._loop.call_later(_FLUSH_LIMIT, ready)
            self._journal.courier.put(partial(self._soon, ready))

    def _soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)

    def _condemn(self, cause: Cause) -> None:
        self._cause, self.error = cause, group_error(cause, self.plan.settings.group)
        self._state = "failed"
        self._condemned.set()


@atexit.register
def _abort_open_groups() -> None:
    """The keeper would sweep up anyway, but only after the caller has been seen to exit."""
    ours = [driver for driver in list(_open) if driver._pid == os.getpid()]
    for driver in ours:
        driver.request(lambda machine, now, _: machine.abort(now, "the caller is exiting"), None)
    for driver in ours:
        driver.thread.join(10)
