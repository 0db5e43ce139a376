"""Makes groups whose workers are like the engine's first ones. It needs no vLLM."""

import itertools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...model.errors import CoordinatorError, GroupError
from ...model.text import name_ranks
from ...protocol.restarts import RestartPolicy
from ...system.threads import daemon_thread
from ..groups import GroupRecipe, WorkerGroup
from ..reporting import logger
from .journal import Journal, WorkerCall

#: A new standby leaves the CPUs to the requests that have just been resumed for this long.
_HEAD_START = 1.0


class UnlikeWorkers(CoordinatorError):
    """New workers have started, and are not what the old ones were."""


class Replacements:
    def __init__(
        self, recipe: GroupRecipe, frozen_worker: bytes, journal: Journal, weights: Sequence[int]
    ) -> None:
        """`frozen_worker` is the pickled worker from before the engine changed its configuration.

        `weights` has a checksum of each of the first ranks' weights.
        """
        self._recipe, self._frozen_worker = recipe, frozen_worker
        self._journal, self._weights = journal, weights
        self._numbers = itertools.count(1)

    def prepare(self, *, standby: bool, is_tried: bool) -> WorkerGroup:
        """One that `is_tried` runs made-up steps in its start, whatever the configuration says."""
        worker: Callable[..., Any] = pickle.loads(self._frozen_worker)
        return WorkerGroup(self._recipe, partial(worker, always_warms_up=is_tried), standby=standby)

    def start(self, group: WorkerGroup) -> None:
        """Raises `GroupError` or `UnlikeWorkers`, and the group has then ended."""
        group.start()
        self._repeat(group, self._journal.start)
        weights = enumerate(zip(group.ask("sum_up_weights"), self._weights, strict=True))
        if other := [rank for rank, (new, old) in weights if new != old]:
            group.dismiss()
            group.wait_until_reaped()
            raise UnlikeWorkers(
                f"{name_ranks(other)} loaded other weights than at the start, so the model's files "
                "have most likely changed"
            )
        group.ask("reseed", next(self._numbers))

    def catch_up(self, group: WorkerGroup) -> None:
        """Does what has been done to the workers since the start. Raises `GroupError`."""
        self._repeat(group, self._journal.since_the_start)

    def _repeat(self, group: WorkerGroup, calls: Sequence[WorkerCall]) -> None:
        limit = self._recipe.spec.timeouts.phase
        for call in calls:
            group.call(call.name, call.arguments, limit, recovers=False)[1].result()


class Standby:
    """Keeps one further group started and warm, on a thread of its own."""

    def __init__(self, replacements: Replacements, policy: RestartPolicy) -> None:
        self._replacements, self._policy = replacements, policy
        self._changed = threading.Condition()
        #: Under that lock. The group is the one that is starting, or ready.
        self._group: WorkerGroup | None = None
        self._is_ready = self._is_closed = False
        #: The failed group that the last standby took over from, whose agent the next one gets.
        self._predecessor: WorkerGroup | None = None
        self._thread = daemon_thread("standby", self._keep)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        group = self._group
        return self._is_ready and group is not None and group.error is None

    def take(self, predecessor: WorkerGroup) -> WorkerGroup | None:
        with self._changed:
            if not (self.is_ready and (group := self._group)):
                return None
            self._group, self._is_ready, self._predecessor = None, False, predecessor
            self._changed.notify_all()
        group.promote()
        return group

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        while self._thread.is_alive():  # A group that has yet to begin can't be told.
            if group := self._group:
                group.dismiss()
            self._thread.join(0.05)

    def _keep(self) -> None:
        in_a_row, delay = 0, 0.0
        while not self._is_closed_after(delay):
            try:
                ready_for = self._hold_one()
            except CoordinatorError as error:
                ready_for = 0.0
                if not (isinstance(error, GroupError) or self._is_closed):  # That one is logged.
                    logger.warning("A standby could not be started: %s", error)
            if ready_for is None:
                in_a_row, delay = 0, _HEAD_START
                continue
            in_a_row = self._policy.in_a_row(in_a_row, ready_for)
            restarts, _, delay = self._policy.decide(in_a_row)
            if not (restarts or self._is_closed):
                logger.warning("The engine goes on without a standby: %d have failed", in_a_row)
                return

    def _is_closed_after(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._is_closed, seconds)

    def _hold_one(self) -> float | None:
        """The seconds for which it was ready. None if it has taken over."""
        predecessor, self._predecessor = self._predecessor, None
        if predecessor:
            predecessor.wait_until_reaped()
        self._group = group = self._replacements.prepare(standby=True, is_tried=True)
        group.on_failure = self._notify
        self._replacements.start(group)
        logger.info("A standby is ready")
        began = time.monotonic()
        with self._changed:
            self._is_ready = True
            self._changed.wait_for(lambda: self._group is None or group.error or self._is_closed)
            if self._group is None:
                return None
            self._is_ready = False
        group.dismiss()
        group.wait_until_reaped()
        return time.monotonic() - began

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
