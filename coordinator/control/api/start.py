"""The two ways to start a group."""

import asyncio
from collections.abc import Callable, Generator, Iterable
from typing import Any

from ...launchers.base import Launcher
from ...model.errors import SpecError
from ...model.spec import GroupSpec, Phase
from ...model.status import Event, Status
from ..engine.loop import CoordinatorLoop
from ..engine.plan import prepare
from .group import BlockingGroup, Group
from .requests import raise_ended
from .waiting import answer, answer_blocking, despite_cancellation, despite_interruption


class Starting:
    """What `start` returns. Await it or enter it, once, for a `Group` or a `GroupError`."""

    def __init__(self, coordinator: CoordinatorLoop) -> None:
        self._coordinator = coordinator
        self._group = Group(self._coordinator)
        self._used = False

    def status(self) -> Status:
        """A snapshot of the group, also while it starts."""
        return self._coordinator.status()

    async def __aenter__(self) -> Group:
        if self._used:
            raise SpecError("this start has been awaited already; call start() again")
        self._used, coordinator = True, self._coordinator
        try:
            ready = await answer(coordinator, coordinator.begin)
        except (asyncio.CancelledError, KeyboardInterrupt):
            await despite_cancellation(coordinator, coordinator.aborting("the start was cancelled"))
            raise
        if ready is None:
            raise_ended(coordinator)
        return self._group

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._group.__aexit__(kind, error, trace)

    def __await__(self) -> Generator[Any, None, Group]:
        return self.__aenter__().__await__()


def begin_blocking(coordinator: CoordinatorLoop) -> BlockingGroup:
    try:
        ready = answer_blocking(coordinator, coordinator.begin)
    except BaseException:
        if coordinator.running:
            despite_interruption(coordinator, coordinator.aborting("the start was interrupted"))
        raise
    if ready is None:
        raise_ended(coordinator)
    return BlockingGroup(coordinator)


def start(
    spec: GroupSpec,
    *,
    worker: Callable[..., Any] | None = None,
    phases: Iterable[Phase] = (),
    launcher: Launcher | None = None,
    on_event: Callable[[Event], object] | None = None,
    owner: int | None = None,
) -> Starting:
    """Starts a group. Await the result or enter it: either every rank is ready, or it raises.

    A bad argument raises `SpecError` at once, and a failed start one `GroupError`. Cancelling the
    start kills the ranks.

    Args:
        spec: The group's shape and settings.
        worker: Each rank calls `worker(ctx)` once, and calls can then name the result's methods.
        phases: Further steps of the start.
        launcher: Where the ranks run; by default `Local()`.
        on_event: Gets each `Event` in order, on a thread of its own. The start and the end wait
            1 s for it, and it misses "progress" events while it is 10,000 behind.
        owner: The group is aborted when the process with this pid ends, as when the caller does.
    """
    return Starting(CoordinatorLoop(prepare(spec, worker, phases, launcher, on_event, owner)))


def start_blocking(
    spec: GroupSpec,
    *,
    worker: Callable[..., Any] | None = None,
    phases: Iterable[Phase] = (),
    launcher: Launcher | None = None,
    on_event: Callable[[Event], object] | None = None,
    owner: int | None = None,
) -> BlockingGroup:
    """`start` for code without a loop. Use the result with `with`, or call its `close()`."""
    return begin_blocking(CoordinatorLoop(prepare(spec, worker, phases, launcher, on_event, owner)))
