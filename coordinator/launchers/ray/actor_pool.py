"""A launcher's actors, one for each node of each group, kept warm while the launcher is held.

Ray never counts a node with a live actor as idle, even one without resources. So that an autoscaler
can remove them, nodes other than the caller's keep an unused actor only for `IDLE_LIMIT` seconds.
"""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.runtime_env import RuntimeEnv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...model.errors import SpecError
from ...system.executors import run_in_thread
from .connection import Connection, result_of
from .remote import NodeActor, PlacementOwner, process_id, wait_for_keeper

IDLE_LIMIT = 60.0
_STOP_LIMIT = 5.0
#: How long a node that may be frozen or cut off has to show that it is not.
_PING_LIMIT = 0.3
_CLOSE_LIMIT = 20.0
# No resources: the ranks' are held by the placement group. No retries: they would hide a crash.
_Actor: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(NodeActor)
_PlacementOwner: Any = ray.remote(num_cpus=0)(PlacementOwner)
_wait_for_keeper: Any = ray.remote(num_cpus=0, max_retries=0)(wait_for_keeper)


class PooledActor(NamedTuple):
    node: str
    actor: Any
    owner: bool
    warm: bool = False
    #: The pid of its keeper, once it has one.
    keeper: int | None = None
    #: When it is dismissed, if it is still idle then.
    expires: float = math.inf


class ActorPool:
    def __init__(self, runtime_env: Mapping[str, Any] | None, is_held: Callable[[], bool]) -> None:
        self.runtime_env = _checked(runtime_env) if runtime_env else None
        self._is_held = is_held
        self._lock = threading.Lock()
        self._idle: list[PooledActor] = []
        #: What the idle actors were made through. Holding it keeps an embedded cluster up.
        self._connection: Connection | None = None
        self._timer: threading.Timer | None = None

    def use(self, connection: Connection) -> None:
        """Called by each lease before it takes anything."""
        with self._lock:
            stale = self._connection
            if stale is not None and stale.identity == connection.identity:
                return
            self._idle = []
            self._cancel_timer()
            self._connection = connection.share() if self._is_held() else None
        if stale is not None:
            stale.release()

    def take(self, node: str, *, owner: bool = False) -> PooledActor:
        with self._lock:
            for index, pooled in enumerate(self._idle):
                if (pooled.node, pooled.owner) == (node, owner):
                    return self._idle.pop(index)
        return self.make(node, owner=owner)

    def make(self, node: str, *, owner: bool = False) -> PooledActor:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        if owner:  # It inherits the caller's runtime environment, which has this package.
            detached = {"lifetime": "detached", "namespace": "coordinator"}
            placed = _PlacementOwner.options(scheduling_strategy=there, **detached)
            actor = placed.remote(process_id())
        else:
            actor = _Actor.options(scheduling_strategy=there, runtime_env=self.runtime_env).remote()
        return PooledActor(node, actor, owner)

    def keep(self, pooled: PooledActor) -> bool:
        """Whether it was kept. The holder lets go before `close_idle` runs, so none is missed."""
        with self._lock:
            if not self._is_held() or self._connection is None:
                return False
            limit = math.inf if pooled.node == self._connection.node else IDLE_LIMIT
            self._idle.append(pooled._replace(warm=True, expires=time.monotonic() + limit))
            self._set_timer()
            return True

    def _set_timer(self) -> None:
        """For the first actor to expire. Called under the lock."""
        first = min((pooled.expires for pooled in self._idle), default=math.inf)
        if self._timer is None and first < math.inf:
            self._timer = threading.Timer(first - time.monotonic(), self._expire)
            self._timer.name, self._timer.daemon = "coordinator-ray-idle", True
            self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread() or self._connection is None:
                return  # `close_idle` came first.
            now, connection, self._timer = time.monotonic(), self._connection.share(), None
            expired = [pooled for pooled in self._idle if pooled.expires <= now]
            self._idle = [pooled for pooled in self._idle if pooled.expires > now]
            self._set_timer()
        self._end(expired, connection)

    def dismiss(
        self, sound: Sequence[PooledActor], doubtful: Sequence[PooledActor] = ()
    ) -> list[int]:
        """End the actors, and return the pids that their agents could not reap.

        An actor that does not answer in time is killed anyway, and its keeper then sweeps up.
        """
        try:
            stops = [pooled.actor.stop.remote() for pooled in sound]
            pings = {pooled.actor.version.remote(): pooled for pooled in doubtful}
            for ping, answer in _answers(list(pings), _PING_LIMIT):
                pooled = pings[ping]
                if not isinstance(answer, RayError):
                    stops.append(pooled.actor.stop.remote())
                elif isinstance(answer, ActorDiedError) and pooled.keeper:
                    there = NodeAffinitySchedulingStrategy(pooled.node, soft=False)
                    options = {"scheduling_strategy": there, "runtime_env": self.runtime_env}
                    stops.append(_wait_for_keeper.options(**options).remote(pooled.keeper))
            left = [pids for _, pids in _answers(stops, _STOP_LIMIT) if isinstance(pids, tuple)]
        finally:
            for pooled in (*sound, *doubtful):
                ray.kill(pooled.actor)
        return [pid for pids in left for pid in pids]

    def close_idle(self) -> None:
        with self._lock:
            idle, connection = self._idle, self._connection
            self._idle, self._connection = [], None
            self._cancel_timer()
        if connection is not None:
            ending = run_in_thread("ray", lambda: self._end(idle, connection))
            concurrent.futures.wait([ending], _CLOSE_LIMIT)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _end(self, idle: Sequence[PooledActor], connection: Connection) -> None:
        try:
            if connection.is_current:
                self.dismiss(idle)
        finally:
            connection.release()


def _answers(refs: list[Any], limit: float) -> list[tuple[Any, Any]]:
    ready = ray.wait(refs, num_returns=len(refs), timeout=limit)[0] if refs else []
    return [(ref, result_of(ref)) for ref in ready]


def _checked(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    try:
        checked = dict(RuntimeEnv(**runtime_env).to_dict())
    except (TypeError, ValueError) as error:
        raise SpecError(f"runtime_env: {error}") from error
    for place in (checked.get("working_dir"), *checked.get("py_modules", ())):
        if place is not None and "://" not in str(place):
            raise SpecError(
                f"runtime_env has the local path {place!r}, which Ray uploads only for a whole "
                "job: give it to ray.init(runtime_env=...), and the ranks inherit it"
            )
    return checked
