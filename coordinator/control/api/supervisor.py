"""Keeps one group running: starts it in the background, and again whenever it fails."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

import anyio

from ...diagnosis.report.inspection import Inspection
from ...launchers.base import Launcher
from ...launchers.local import Local
from ...model.errors import CoordinatorError, GroupError, SpecError
from ...model.spec import GroupSpec, Phase
from ...model.status import Event, Status
from ...protocol.restarts import RestartPolicy
from .group import Group
from .start import Starting, start

#: Runs one group to its end, given the number of restarts so far.
_Attempt = Callable[[int], Awaitable[None]]


async def restart_on_failure(
    policy: RestartPolicy, attempt: _Attempt, ready_for: Callable[[], float | None] = lambda: 0
) -> None:
    """`ready_for` tells how long the group that failed had been ready, or None to give up."""
    in_a_row = 0
    for restarts in itertools.count():
        try:
            return await attempt(restarts)
        except GroupError:
            if (seconds := ready_for()) is None:
                raise
            in_a_row = policy.in_a_row(in_a_row, seconds)
            if (delay := policy.delay(in_a_row)) is None:
                raise
        await asyncio.sleep(delay)


class Supervisor:
    """An async context manager that returns at once and keeps a group running inside its block.

    The first restart is immediate. The next waits `backoff` seconds, and each further one twice as
    long, up to `max_backoff`. After `max_restarts` of them in a row (`math.inf`: never) it gives
    up. A group that stays ready for `reset_after` seconds ends the row.

    The other arguments are those of `start`. Use it from the event loop that entered it; only
    `status()`, `last_error` and `restarts`, the number of them so far, work from any thread.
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
    ) -> None:
        self._policy = RestartPolicy(max_restarts, backoff, max_backoff, reset_after)
        self._launcher = Local() if launcher is None else launcher
        phases = tuple(phases)
        self._prepare: Callable[[], Starting] = lambda: start(
            spec, worker=worker, phases=phases, launcher=self._launcher, on_event=on_event
        )
        self._starting = self._prepare()
        self._group: Group | None = None
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._closing = False
        self._last_error: GroupError | None = None
        self._outcome_seen = False
        self.restarts = 0

    @property
    def group(self) -> Group:
        """The ready group. Raises `CoordinatorError` at once while there is none."""
        if (group := self._ready_group()) is None:
            raise CoordinatorError(f"no group is ready: {self._why_not()}") from self.last_error
        return group

    @property
    def last_error(self) -> GroupError | None:
        """The latest failure, which outlasts a successful restart."""
        return self.status().error or self._last_error

    def status(self) -> Status:
        """That of the latest group. Its state is `failed` during a back-off."""
        handed_over = self._group is not None
        status = self._starting.status()
        if status.state == "ready" and not handed_over:  # `group` would still raise.
            return dataclasses.replace(status, state="starting", phase=status.phases[-1])
        return status

    async def ready(self) -> Group:
        """Wait for a ready group. Raises the last `GroupError` if restarts run out first."""
        while (group := self._ready_group()) is None:
            if self._running().done():
                await self.wait()
                return self.group
            await self._changed.wait()
        return group

    async def wait(self) -> None:
        """Return once the group is closed; raise the last `GroupError` when restarts run out."""
        task = self._running()
        await asyncio.wait([task])  # Unlike a bare await, this cancels nothing if it is cancelled.
        self._outcome_seen = True
        if not task.cancelled():
            task.result()

    async def close(self) -> None:
        """Restart no more, and drain and close the group. A start in progress is abandoned.

        Raises the `GroupError` of a failed close, or of used-up restarts that nobody has seen.
        """
        await self._stop(abort=None)
        if not self._outcome_seen:
            await self.wait()

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise SpecError("a Supervisor can be entered only once")
        await self._launcher.__aenter__()
        supervising = restart_on_failure(self._policy, self._attempt, self._ready_for)
        self._task = asyncio.create_task(supervising, name="coordinator-supervisor")
        self._task.add_done_callback(lambda _: self._announce())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                await self.close()
        finally:
            # Also reached by a close that was cancelled halfway, which must leave nothing either.
            with anyio.CancelScope(shield=True):
                try:
                    await self._stop(abort="the supervisor's block was left by an exception")
                    with contextlib.suppress(CoordinatorError):  # The block's own error wins.
                        await self.wait()
                finally:
                    await self._launcher.__aexit__()

    async def _inspect(self) -> Inspection:
        """The latest group, in whatever state."""
        return await self._starting._coordinator.inspect()

    async def _attempt(self, restarts: int) -> None:
        self._ready_at = math.inf
        if restarts:
            self._starting, self.restarts = self._prepare(), restarts
        try:
            self._group = await self._starting
            self._ready_at = time.monotonic()
            self._announce()
            await self._group.wait()
        except GroupError as error:
            self._group, self._last_error = None, error
            raise

    def _ready_for(self) -> float | None:
        return None if self._closing else time.monotonic() - self._ready_at

    async def _stop(self, abort: str | None) -> None:
        task = self._running()
        first, self._closing = not self._closing, True
        group = self._group
        if group is None:
            if first:  # A second cancellation would cut short the reaping that the first began.
                task.cancel()
        elif not task.done():
            with contextlib.suppress(GroupError):  # The task ends with it, and `wait` raises it.
                await (group.close() if abort is None else group.abort(abort))
        await asyncio.wait([task])

    def _running(self) -> asyncio.Task[None]:
        if self._task is None:
            raise SpecError("enter the Supervisor first, with `async with`")
        return self._task

    def _ready_group(self) -> Group | None:
        # The group learns of its failure on its own thread, before our task does.
        group = self._group
        return group if group and not self._closing and group.status().state == "ready" else None

    def _why_not(self) -> str:
        status = self.status()
        if self._closing or status.state in ("draining", "closed"):
            return "it is closed" if status.state == "closed" else "it is closing"
        if status.error is None:
            return f"it is {'restarting' if self.restarts else 'starting'} (phase {status.phase})"
        if self._running().done():
            return f"it failed, and no restarts are left: {status.error.summary}"
        return f"it failed: {status.error.summary}"

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
