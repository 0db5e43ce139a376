"""Keeps one group serving: starts it in the background, and another whenever it fails."""

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import anyio

from ...diagnosis.report.inspection import Inspection
from ...launchers.base import Launcher, SupervisorScope
from ...launchers.local import Local
from ...launchers.ray.launchers import RayActors
from ...model.errors import CoordinatorError, GroupError, SpecError
from ...model.spec import GroupSpec, Phase
from ...model.status import Event, Status
from ...protocol.restarts import RestartPolicy, check_standby
from ...protocol.supervision.machine import SupervisorMachine
from ...system.executors import in_thread
from ..api.group import Group
from ..api.requests import CallOptions, Target
from ..api.waiting import despite_cancellation
from ..engine.loop import CoordinatorLoop
from ..engine.plan import StartPlan, prepare
from .calls import SupervisorCalls
from .loop import SupervisorLoop, Worker

_RELEASE_LIMIT = 10.0


class Supervisor(SupervisorCalls):
    """An async context manager that returns at once and keeps a group running inside its block.

    The first restart is immediate. The next waits `backoff` seconds, and each further one twice as
    long, up to `max_backoff`. After `max_restarts` of them in a row (`math.inf`: never) it gives
    up. A group that stays ready for `reset_after` seconds ends the row. A retried call that fails
    group after group uses up none of them, but it also gives up when more than `max_restarts` calls
    have done so and none has been answered between them.

    `standby` more groups are kept started, or parked ahead of the phase `standby_before`. One takes
    over at once, which counts as a restart.

    The other arguments are those of `start`. Use it from the event loop that entered it; only
    `status()`, `standbys`, `last_error` and `restarts` work from any thread.
    """

    def __init__(
        self,
        spec: GroupSpec,
        *,
        worker: Callable[..., Any] | None = None,
        phases: Iterable[Phase] = (),
        launcher: Launcher | None = None,
        on_event: Callable[[Event], object] | None = None,
        max_restarts: float = 3,
        backoff: float = 1,
        max_backoff: float = 30,
        reset_after: float = 600,
        standby: int = 0,
        standby_before: str | None = None,
    ) -> None:
        policy = RestartPolicy(max_restarts, backoff, max_backoff, reset_after)
        self._launcher = Local() if launcher is None else launcher
        self._plan = partial(prepare, spec, phases=tuple(phases), launcher=self._launcher)
        self._on_event, self._event_lock = on_event, threading.Lock()
        plan = self._plan(on_event=on_event)
        check_standby(standby, standby_before, [name for name, _ in plan.phases])
        if standby:
            _require_room_for_two("standby", plan)
        linger = max(spec.timeouts.call, spec.timeouts.drain)
        machine = SupervisorMachine(policy, standby, standby_before is not None, linger)
        runner = SupervisorLoop(machine, self._prepare, worker, standby_before)
        shares = isinstance(self._launcher, Local)
        options = CallOptions(runner.latest, spec.timeouts.call, in_turn=True, shares=shares)
        super().__init__(runner, options, 0, None)
        self._group: Group | None = None
        self._replacing = asyncio.Lock()

    @property
    def group(self) -> Group:
        """The ready group. Raises `CoordinatorError` at once while there is none."""
        if (group := self._ready_group()) is None:
            why = self._runner.why_none(self.status())
            raise CoordinatorError(f"no group is ready: {why}") from self.last_error
        return group

    @property
    def last_error(self) -> GroupError | None:
        """The latest failure of a current group, which outlasts a successful restart."""
        return self._runner.last_error

    @property
    def restarts(self) -> int:
        """The restarts and takeovers so far."""
        return self._runner.restarts

    @property
    def standbys(self) -> tuple[Status, ...]:
        """The status of each standby, the next to take over first."""
        return tuple(map(self._status, self._runner.standbys))

    def status(self) -> Status:
        """That of the current group. Its state is `failed` during a back-off."""
        return self._status(self._runner.shown())

    async def ready(self, *, standby: bool = False) -> Group:
        """Wait for a ready group; with `standby`, also until every standby is ready or parked.

        Raises the last `GroupError` if restarts run out first, and a standby's if more than
        `max_restarts` of them fail meanwhile. The group serves on, and more are tried.
        """
        self._check_loop()
        runner = self._runner
        most_failures = runner.standby_failures + runner.machine.max_restarts
        while not (group := self._ready_group()) or (standby and not runner.is_complete()):
            if runner.stopped.is_set():
                await self.wait()
                return self.group
            if group and runner.standby_error and runner.standby_failures > most_failures:
                raise runner.standby_error.with_traceback(None)
            await runner.changed.wait()
        return group

    async def replace(self, *, worker: Callable[..., Any] | None = None) -> None:
        """Start a group with `worker`, by default the present one; switch to it; close the old.

        No call is dropped. If the new group fails to start, this raises its `GroupError` and the
        old one serves on, as it does if this is cancelled before the switch.
        """
        self._check_loop()
        _require_room_for_two("replace()", self._runner.latest.plan)
        async with self._replacing:
            await self._runner.replace(self._runner.worker if worker is None else worker)

    async def wait(self) -> None:
        """Return once the group is closed; raise the last `GroupError` when restarts run out."""
        self._check_loop()
        await self._runner.stopped.wait()
        self._runner.error_seen = True
        if self._runner.error:
            raise self._runner.error.with_traceback(None)

    async def close(self) -> None:
        """Restart no more, and drain and close the groups. A start in progress is abandoned.

        Raises the `GroupError` of a failed close, or of used-up restarts that nobody has seen.
        """
        self._check_loop()
        self._runner.close()
        try:
            await self._runner.stopped.wait()
        except asyncio.CancelledError:
            await self._abort("close() was cancelled")
            raise
        await self._release_hosts()
        if not self._runner.error_seen:
            await self.wait()

    async def __aenter__(self) -> Self:
        if hasattr(self._runner, "loop"):
            raise SpecError("a Supervisor can be entered only once")
        await self._launcher.__aenter__()
        self._runner.begin()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        async with contextlib.AsyncExitStack() as leaving:
            leaving.push_async_callback(self._launcher.__aexit__)
            leaving.push_async_callback(self._release_hosts)
            if error is None:
                await self.close()
            else:
                await self._abort("the supervisor's block was left by an exception")

    async def _abort(self, reason: str) -> None:
        self._runner.close(reason)
        async with contextlib.AsyncExitStack() as reaping:
            for group in self._runner.groups.values():
                reaping.push_async_callback(despite_cancellation, group, group.aborting(reason))
        with anyio.CancelScope(shield=True):
            await self._runner.stopped.wait()

    async def _release_hosts(self) -> None:
        with anyio.move_on_after(_RELEASE_LIMIT, shield=True):
            await in_thread("release", self._runner.scope.close)

    def _prepare(self, worker: Worker, scope: SupervisorScope) -> CoordinatorLoop:
        on_event = None if self._on_event is None else self._deliver
        return CoordinatorLoop(self._plan(worker, on_event=on_event, scope=scope))

    def _deliver(self, event: Event) -> None:
        assert self._on_event is not None
        with self._event_lock:  # Each group has a thread for its events.
            self._on_event(event)

    def _status(self, group: CoordinatorLoop) -> Status:
        has_started, status = self._runner.has_started(group), group.status()
        if status.state == "ready" and not has_started:  # `group` would still raise.
            return dataclasses.replace(status, state="starting", phase=status.phases[-1])
        return status

    def _ready_group(self) -> Group | None:
        if not self._runner.serves(shown := self._runner.shown()) or self._runner.machine.stopping:
            return None
        if self._group is None or self._group._coordinator is not shown:
            self._group = Group(shown)
        return self._group


class ServedSupervisor(Supervisor):
    """A supervisor with what the service needs beyond a user's program."""

    @property
    def worker(self) -> Worker:
        """The current group's worker, which `replace` changes."""
        return self._runner.worker

    def outlook(self) -> dict[str, Any]:
        """JSON-ready: the groups that are in reserve, and when or whether another will start."""
        machine = self._runner.machine
        has_failed = self.status().state == "failed"
        return {
            "standbys": [each.to_dict() for each in self.standbys],
            "standbys_wanted": machine.standby,
            "restart_in": machine.restart_in(self._runner.loop.time()) if has_failed else None,
            "gave_up": machine.gave_up,
        }

    def pipelined(self) -> SupervisorCalls:
        """A view whose calls go to the ranks as they come, and do not outlive their group."""
        return SupervisorCalls(
            self._runner, dataclasses.replace(self._options, in_turn=False), 0, 0
        )

    async def ask(self, view: SupervisorCalls, question: Target) -> Any:
        """Calls a function of ours on `view`. Its answer does not show that the worker is sound."""
        return await view._call(view._fresh_options().request(question, (), {}), by_worker=False)

    async def inspect(self) -> Inspection:
        """Inspects the current group, in whatever state it is."""
        return await self._runner.shown().inspect()

    async def abort(self, reason: str) -> None:
        """Restarts no more, and kills and reaps every group."""
        await self._abort(reason)


def _require_room_for_two(what: str, plan: StartPlan) -> None:
    if isinstance(plan.launcher, RayActors) or plan.spec.driver_rank is not None:
        where = "the caller, as driver_rank," if plan.spec.driver_rank is not None else "an actor"
        raise SpecError(f"{what} runs two groups at once, but {where} can be a rank of only one")
