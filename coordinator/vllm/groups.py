"""The groups that run one engine's workers, and the calls on each. It needs no vLLM."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..control.api.group import BlockingGroup
from ..control.api.start import begin_blocking
from ..control.api.waiting import answer_blocking
from ..control.engine.loop import CoordinatorLoop
from ..control.engine.plan import prepare
from ..launchers.base import Launcher
from ..model.errors import GroupError
from ..model.spec import GroupSpec, Phase
from ..model.status import Event, Status
from .calls.futures import RpcFuture
from .calls.release import OutputGate
from .options import in_vllms_terms


@dataclass(frozen=True)
class GroupRecipe:
    """What all of an engine's groups have in common."""

    spec: GroupSpec
    phases: Sequence[Phase]
    launcher: Launcher
    on_event: Callable[[Event], object]
    owner: int | None


class WorkerGroup:
    """Only the engine's thread calls it once it serves. Any thread may look at it, or end it."""

    def __init__(
        self, recipe: GroupRecipe, worker: Callable[..., Any], *, standby: bool = False
    ) -> None:
        plan = prepare(
            recipe.spec, worker, recipe.phases, recipe.launcher, recipe.on_event, recipe.owner
        )
        plan.lease.role = "standby" if standby else "current"
        self._coordinator = CoordinatorLoop(plan)
        self._coordinator.on_failure = self._failed
        self._group = BlockingGroup(self._coordinator)
        self._gate = OutputGate(self._group)
        #: With this, its steps fail as soon as the cause is known, and not only once it is reaped.
        self.on_failure: Callable[[], None] | None = None
        self._steps: deque[RpcFuture] = deque()
        self._moved_at = math.inf

    @property
    def error(self) -> GroupError | None:
        return self._coordinator.error

    @property
    def stepping_since(self) -> float:
        """When a step last began or ended. Infinite while none is under way."""
        return self._moved_at if any(not each.done() for each in list(self._steps)) else math.inf

    def status(self) -> Status:
        return self._group.status()

    def start(self) -> None:
        begin_blocking(self._coordinator)

    def promote(self) -> None:
        self._coordinator.plan.lease.role = "current"

    def call(
        self,
        name: str,
        arguments: tuple[Any, ...],
        limit: float,
        *,
        recovers: bool,
        timeout: float | None = None,
    ) -> tuple[Future[Any], RpcFuture]:
        """The runner's `call`: how it ends on the ranks, and its result for the engine."""
        calls = self._group.options(
            name=name, timeout=limit, recover=Exception if recovers else None
        )
        call = calls.submit("call", *arguments)
        return call, RpcFuture(call, name, partial(self._gate.release, name, None), timeout)

    def ask(self, method: str, *args: Any) -> list[Any]:
        """Runs another of the runner's methods on every rank."""
        return list(self._group.call(method, *args))

    def step(
        self, name: str, kind: Hashable, arguments: tuple[Any, ...], combine: Callable[[Any], Any]
    ) -> RpcFuture:
        """The runner's `step`. Any error in one ends the group."""

        def release(replies: Any) -> Any:
            self._moved_at = time.monotonic()
            return self._gate.release(name, kind, replies)

        while self._steps and self._steps[0].done():
            self._steps.popleft()
        if not self._steps:
            self._moved_at = time.monotonic()
        call = self._group.options(name=name).submit("step", name, *arguments)
        self._steps.append(future := RpcFuture(call, name, release, combine=combine))
        if self.error and self.on_failure:
            future.fail(self.error)
        return future

    def wait_until_reaped(self) -> None:
        """For one that has failed. Its agent and its memory are then free for the next."""
        answer_blocking(self._coordinator, partial(self._coordinator.request, None))

    def close(self) -> None:
        with contextlib.suppress(GroupError):  # The reporter has logged it.
            self._group.close()

    def dismiss(self) -> None:
        """Ends one that has never served, without an error. It does not wait."""
        self._coordinator.dismiss()

    def _failed(self) -> None:
        """On the coordinator's thread, before anybody else has the error."""
        error = self._coordinator.error
        assert error
        error.hints = tuple(map(in_vllms_terms, error.hints))
        if self.on_failure:
            for future in list(self._steps):
                future.fail(error)
            self.on_failure()
