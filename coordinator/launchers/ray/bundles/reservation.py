"""A placement group of ours, which goes with the last of those who share it."""

import threading
import time
from typing import Self

import ray
from ray.util.placement_group import PlacementGroup

from ..actor_pool import ActorPool, PooledActor
from ..connection import Connection, live_nodes
from ..placement import Bundle

_SCHEDULING_LIMIT = 2.0


class RayReservation:
    def __init__(
        self,
        group: PlacementGroup,
        bundles: dict[int, Bundle],
        owner: PooledActor | None,
        pool: ActorPool,
        connection: Connection,
    ) -> None:
        self.group, self.bundles, self._owner, self._pool = group, bundles, owner, pool
        self._connection = connection.share()
        self._users, self._lock = 1, threading.Lock()

    def is_sound(self) -> bool:
        """Whether another group can start in it."""
        if not self._connection.is_current:
            return False
        table = ray.util.placement_group_table(self.group)
        if table.get("state") != "CREATED":  # If nobody waits for it, a new plan may fit better.
            return table.get("state") == "PENDING" and self._users > 1
        usable = {node.id for node in live_nodes().values() if not node.draining}
        return usable.issuperset(table["bundles_to_node_id"].values())

    def share(self) -> Self:
        with self._lock:
            self._users += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        try:
            if self._connection.is_current:
                remove_placement_group(self.group)
                if self._owner and not self._pool.keep(self._owner):
                    ray.kill(self._owner.actor)
        finally:
            self._connection.release()


def remove_placement_group(group: PlacementGroup) -> None:
    """Not while Ray is placing it: Ray 2.61 would keep its resources reserved for good."""
    deadline = time.monotonic() + _SCHEDULING_LIMIT
    while _is_being_placed(group) and time.monotonic() < deadline:
        time.sleep(0.005)
    ray.util.remove_placement_group(group)


def _is_being_placed(group: PlacementGroup) -> bool:
    table = ray.util.placement_group_table(group)
    waits = table.get("stats", {}).get("scheduling_state") in ("INFEASIBLE", "NO_RESOURCES")
    return table.get("state", "REMOVED") not in ("CREATED", "REMOVED") and not waits
