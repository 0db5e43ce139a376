"""Runs a supervisor's state machine on the caller's event loop, and starts and stops its groups."""

import asyncio
import math
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from ...launchers.base import SupervisorScope
from ...model.errors import CallError, FailureKind, GroupError
from ...model.status import Status
from ...protocol.commands import Resolve
from ...protocol.supervision import commands as c
from ...protocol.supervision.machine import GroupRole, GroupStage, SupervisorMachine
from ...system.executors import call_soon
from ...wire.channel import hang_up, tell
from ..engine.loop import CoordinatorLoop
from .router import CallRouter

Worker = Callable[..., Any] | None


class NoGroup(CallError):
    """A call was not run, since no group was there to take it."""


class SupervisorLoop:
    """`latest`, `standbys`, `restarts`, `last_error` and `shown()` are for any thread."""

    def __init__(
        self,
        machine: SupervisorMachine,
        prepare: Callable[[Worker, SupervisorScope], CoordinatorLoop],
        worker: Worker,
        park_before: str | None,
    ) -> None:
        self.machine, self._park_before = machine, park_before
        self.scope = SupervisorScope()
        self._prepare = prepare
        #: The group that is current, or was last.
        self.latest = prepare(worker, self.scope)
        self.standbys: tuple[CoordinatorLoop, ...] = ()
        #: Those of them, and the latest, whose start has returned.
        self._ready: frozenset[CoordinatorLoop] = frozenset()
        self.restarts = 0
        self._earlier_error: GroupError | None = None
        #: What has ended the supervision.
        self.error: BaseException | None = None
        self.error_seen = False
        #: How many standbys have failed, and why the last did.
        self.standby_failures = 0
        self.standby_error: BaseException | None = None
        self.changed, self.stopped = asyncio.Event(), asyncio.Event()
        #: By the machine's numbers. A worker's first group is made ahead, to find mistakes at once.
        self._workers: dict[int, Worker] = {0: worker}
        self._prepared = {0: self.latest}
        self.groups: dict[int, CoordinatorLoop] = {}
        self._keeping: dict[int, list[socket.socket]] = {}
        #: Why each group that has not ended, or has just now, failed.
        self._errors: dict[int, BaseException] = {}
        self._replaced: asyncio.Future[BaseException | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    @property
    def worker(self) -> Worker:
        return self._workers[self.machine.worker]

    @property
    def last_error(self) -> GroupError | None:
        return self.latest.error or self._earlier_error

    def shown(self) -> CoordinatorLoop:
        """A group learns of its failure on its own thread, a moment before its standby's turn."""
        latest = self.latest
        if latest.error is None or self.machine.stopping:
            return latest
        return next((each for each in self.standbys if self.serves(each)), self.latest)

    def serves(self, group: CoordinatorLoop) -> bool:
        return group in self._ready and not (group.error or group.closing)

    def has_started(self, group: CoordinatorLoop) -> bool:
        return group in self._ready

    def is_complete(self) -> bool:
        """Whether every standby is ready or parked."""
        found = self.machine.with_role(GroupRole.STANDBY)
        sound = (each for each in found if each.stage > GroupStage.STARTING)
        return sum(not self.groups[each.id].error for each in sound) >= self.machine.standby

    def why_none(self, status: Status) -> str:
        if status.error and self.machine.gave_up:
            return f"it failed, and {self.machine.gave_up}: {status.error.summary}"
        if self.machine.stopping or status.state in ("draining", "closed"):
            return "it is closed" if status.state == "closed" else "it is closing"
        if status.error:
            return f"it failed: {status.error.summary}"
        return f"it is {'restarting' if self.restarts else 'starting'} (phase {status.phase})"

    # From the caller

    def begin(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.router = CallRouter(self.machine, self._step)
        self._change(self.machine.tick)

    def close(self, abort: str | None = None) -> None:
        self._change(self.machine.close, abort)

    async def replace(self, worker: Worker) -> None:
        """One at a time."""
        number = max(self._workers) + 1
        self._prepared = {number: self._prepare(worker, self.scope)}
        self._workers = {self.machine.worker: self.worker, number: worker}
        self._replaced = self.loop.create_future()
        self._change(self.machine.replace, number)
        try:
            error = await self._replaced
        except asyncio.CancelledError:
            self._change(self.machine.cancel_replace)
            raise
        if error:
            raise error.with_traceback(None)

    # From the groups, in the order that each has told it

    def _on_ready(self, id: int, answer: Resolve | None) -> None:
        if answer:
            self._ready |= {self.groups[id]}
            self._announce_standby(id, "is ready")
            self._change(self.machine.ready, id)

    def _on_parked(self, id: int) -> None:
        self._announce_standby(id, f"is parked before phase {self._park_before!r}")
        self._change(self.machine.parked, id)

    def _announce_standby(self, id: int, state: str) -> None:
        if self.machine.groups[id].role is GroupRole.STANDBY:
            self.groups[id].announce("standby", f"a standby {state}")

    def _on_failure(self, id: int) -> None:
        group, machine = self.groups[id], self.machine
        assert group.error
        self._note_error(id, group.error)
        started = self.router.note_failure(group)
        lost_host, was_stopping = group.error.kind is FailureKind.UNREACHABLE, machine.stopping
        machine.failed(self.loop.time(), id, started, lost_host=lost_host)
        if group is self.latest and (machine.gave_up or (was_stopping and group in self._ready)):
            self.error = self.error or group.error
        self._change()

    def _on_ended(self, id: int) -> None:
        if group := self.groups.pop(id, None):
            self._keeping[id] = group.hosts.keeping
        self._change(self.machine.ended, id)
        self._errors.pop(id, None)

    def _unprepared(self, id: int, error: Exception) -> None:
        """The group could not even be made. Where it was to be current, nothing else can be."""
        self._note_error(id, error)
        if self.machine.current is self.machine.groups[id]:
            self.error = error
            self.machine.close(self.loop.time())
        self._change(self.machine.failed, id)
        self._on_ended(id)

    def _note_error(self, id: int, error: BaseException) -> None:
        self._errors[id] = error
        if self.machine.groups[id].role is GroupRole.STANDBY:
            self.standby_failures, self.standby_error = self.standby_failures + 1, error

    # The machine

    def _change(self, method: Callable[..., None] | None = None, *args: object) -> None:
        """A step that may change which groups there are."""
        self._step(method, *args)
        self._publish()

    def _publish(self) -> None:
        found = (self.groups.get(each.id) for each in self.machine.with_role(GroupRole.STANDBY))
        self.standbys = tuple(filter(None, found))
        self._ready &= {self.latest, *self.groups.values()}
        self.changed.set()
        self.changed = asyncio.Event()

    def _step(self, method: Callable[..., None] | None, *args: object) -> None:
        machine = self.machine
        if method:
            method(self.loop.time(), *args)
        while machine.commands:
            self._run(command := machine.commands.popleft())
            if type(command) is c.LaunchGroup:  # Any input may find that one has become due.
                self._publish()
        if machine.wake_at != self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = at = machine.wake_at
            self._timer = None if math.isinf(at) else self.loop.call_at(at, self._tick)

    def _tick(self) -> None:
        self._timer_at = math.inf
        self._change(self.machine.tick)

    def _run(self, command: c.SupervisorCommand) -> None:
        match command:
            case c.SendCall(call, id):
                self.router.send(call, self.groups[id])
            case c.RefuseCall():
                self.router.refuse(command.call, self._refusal(command))
            case c.LaunchGroup():
                self._start(command)
            case c.Promote(id, why) if id in self.groups:
                self._promote(id, why)
            case c.ResumeGroup(id):
                self.groups[id].resume()
            case c.StopGroup(id, None, True):
                self.groups[id].close()
            case c.StopGroup(id, None) if id in self.groups:
                self.groups[id].dismiss()
            case c.StopGroup(id, str(reason)) if id in self.groups:
                self.groups[id].aborting(reason)(None)
            case c.ReleaseKept(id, True):
                for sock in self._keeping.pop(id, ()):
                    hang_up(sock)
            case c.ReleaseKept(id, False):
                for sock in self._keeping[id]:
                    tell(sock, "trim")
            case c.Replaced():
                self._answer_replace(command)
            case c.Stopped():
                self.stopped.set()

    def _start(self, start: c.LaunchGroup) -> None:
        id = start.group
        try:
            ahead = self._prepared.pop(start.worker, None)
            group = self.groups[id] = ahead or self._prepare(self.worker, self.scope)
        except Exception as error:
            self.loop.call_soon(self._unprepared, id, error)
            return
        if start.standby:
            group.plan.lease.role = "standby"
            group.park_before(self._park_before if start.parks else None)
        group.on_parked = partial(call_soon, self.loop, self._on_parked, id)
        group.on_failure = partial(call_soon, self.loop, self._on_failure, id)
        group.request(None, lambda _: call_soon(self.loop, self._on_ended, id))
        group.begin(partial(call_soon, self.loop, self._on_ready, id))

    def _promote(self, id: int, why: c.Promotion) -> None:
        old, new = self.latest, self.groups[id]
        self._earlier_error = self.last_error if old is not new else None
        new.plan.lease.role = "current"
        self.latest = new
        before = f"group {old.plan.settings.group}"
        if why == "replacement":
            old.plan.lease.role = "retired"
            new.announce("replaced", f"a group with the new worker serves in place of {before}")
        elif old is not new:
            self.restarts += 1
        if why == "takeover":
            new.announce("takeover", f"a standby has taken over from {before}")

    def _refusal(self, refusal: c.RefuseCall) -> BaseException:
        if refusal.group is not None:
            return self._errors[refusal.group]
        if self.machine.gave_up and self.error:
            return self.error
        call, why = self.router.calls[refusal.call], self.why_none(self.latest.status())
        if call.error:  # It may have run, which `NoGroup` would deny.
            return call.error
        within = f" within {call.patience:g} s" if refusal.why == "overdue" else ""
        error = NoGroup(f"no group was ready for {call.request.name!r}{within}: {why}")
        error.__cause__ = self.last_error
        return error

    def _answer_replace(self, answer: c.Replaced) -> None:
        if self._replaced is None or self._replaced.done():
            return
        if answer.outcome == "failed" and answer.group in self._errors:
            self._replaced.set_result(self._errors[answer.group])
        elif answer.outcome == "done":
            self._replaced.set_result(None)
        else:
            self._replaced.set_result(self.error or NoGroup("the supervisor is closed or closing"))
