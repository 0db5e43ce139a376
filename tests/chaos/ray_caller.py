"""The caller's side of a chaos run on `Ray` or `RayActors`."""

import contextlib
import os
import threading
import time

import psutil
import ray

from coordinator import Ray, RayActors
from tests.chaos.caller import PRELOAD, name_of

#: How the processes of our actors are named.
HOLDER = "ray::NodeActor"
_SETTLE_LIMIT = 15.0


def ours_under(cluster):
    """The processes of a cluster that are there for a group."""
    marks = ("coord-", "sleep", HOLDER)
    family = psutil.Process(cluster).children(recursive=True)
    return [each for each in family if (name_of(each) or "").startswith(marks) and _runs(each)]


def _runs(process):
    """Ray reaps its workers when it sees fit, and a warm actor its dead keeper on its next use."""
    with contextlib.suppress(psutil.NoSuchProcess):
        reaped_later = process.name().startswith(("ray::", "coord-keeper"))
        return process.status() != psutil.STATUS_ZOMBIE or not reaped_later
    return False


class OnRay:
    def __init__(self, stack, address, cluster):
        ray.init(address, logging_level="error")
        self._cluster = int(cluster)
        self._launcher = stack.enter_context(self._held())

    def _held(self):
        return Ray(preload=PRELOAD)

    def launcher(self, plan, tell):
        return self._launcher

    def family(self):
        names = map(name_of, ours_under(self._cluster))
        return [name for name in names if name and HOLDER not in name]

    def threads(self):
        return [each for each in threading.enumerate() if each.name.startswith("coordinator")]

    def descriptors(self):
        return 0  # Ray's own connections come and go.

    def in_ray(self, plan, outcome):
        deadline = time.monotonic() + _SETTLE_LIMIT
        while (left := list(self._left())) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    def _left(self):
        """In the whole cluster, so what a killed caller left shows in the next run."""
        for group in ray.util.placement_group_table().values():
            if group["state"] != "REMOVED":
                yield f"a placement group, {group['state']}"
        actors = ray._private.state.actors().values()
        ours = [a for a in actors if a["State"] != "DEAD" and a["ActorClassName"] == "NodeActor"]
        if len(ours) > 1:
            yield f"{len(ours)} actors"


@ray.remote
class Tenant:
    def __init__(self, folder):
        import coordinator.rank.hosting.hosted  # noqa: F401

        os.chdir(folder)
        self._before = self._footprint()

    def _footprint(self):
        import torch.distributed as dist

        threads = {each.name for each in threading.enumerate() if "coordinator" in each.name}
        return {*os.environ.items(), *threads, f"a default group: {dist.is_initialized()}"}

    def pid(self):
        return os.getpid()

    def changes(self):
        return list(self._footprint() ^ self._before)


class InActors(OnRay):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._pool, self._used = {}, {}

    def _held(self):
        return RayActors([])

    def launcher(self, plan, tell):
        ranks = [rank for rank in range(plan.spec.world_size) if rank != plan.spec.driver_rank]
        self._drop_unsound()
        fresh = [Tenant.remote(os.getcwd()) for _ in ranks[len(self._pool) :]]
        self._pool |= {actor: psutil.Process(ray.get(actor.pid.remote())) for actor in fresh}
        self._used = dict(list(self._pool.items())[: len(ranks)])
        tell(hosts=list(zip(ranks, (each.pid for each in self._used.values()), strict=True)))
        launcher = RayActors(list(self._used), kill=plan.kill)
        launcher._pool = self._launcher._agents()
        return launcher

    def in_ray(self, plan, outcome):
        phase = outcome.get("error", {}).get("phase", "launch")  # Before its end, some are spared.
        spared = [each.pid for each in self._used.values() if _runs(each)]
        left = [f"actors {spared} live"] if plan.kill and phase != "launch" and spared else []
        return left + super().in_ray(plan, outcome)

    def _drop_unsound(self):
        for actor, process in list(self._pool.items()):
            try:
                if process.status() == psutil.STATUS_STOPPED:
                    process.kill()
                ray.get(actor.pid.remote(), timeout=_SETTLE_LIMIT)
            except (psutil.Error, ray.exceptions.RayActorError):
                del self._pool[actor]

    def _left(self):
        yield from super()._left()
        self._drop_unsound()
        for actor in self._pool:
            with contextlib.suppress(ray.exceptions.RayActorError):
                yield from ray.get(actor.changes.remote(), timeout=_SETTLE_LIMIT)


SITES = {"ray": OnRay, "actors": InActors}
