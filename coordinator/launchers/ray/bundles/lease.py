"""The lease of the `Ray` launcher: a placement group decides the nodes and the GPUs."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....model.errors import Diagnosis, SpecError, unplaceable
from ....model.spec import GroupSpec
from ....model.text import name_ranks, printable
from .. import gpus, placement
from ..actor_pool import ActorPool, PooledActor
from ..connection import live_nodes
from ..lease import RayLease, last_line
from ..placement import Resources
from ..private import free_resources, in_worker
from ..remote import assigned_gpus
from .given import given_bundles
from .reservation import RayReservation

#: Enough to learn which GPU a bundle has, while the caller's own actors use most of it.
_SLIVER = 0.0001
#: `Ray`'s placement_group, bundles, ranks_per_node and resources_per_rank.
Reservation = tuple[PlacementGroup | None, Sequence[int] | None, int | None, Resources]
# Ray would otherwise start a new worker for each task that asks for a GPU.
_assigned_gpus: Any = ray.remote(num_cpus=0, max_calls=0, max_retries=0)(assigned_gpus)


class BundleLease(RayLease):
    def __init__(
        self, spec: GroupSpec, pool: ActorPool, address: str | None, asked: Reservation
    ) -> None:
        given, chosen, self._ranks_per_node, resources = asked
        if spec.device == "cuda" and resources.get("GPU") == 0:
            raise SpecError('device is "cuda", but resources_per_rank reserves no GPU')
        super().__init__(spec, pool, address)
        self._given, self._resources = given, resources
        #: The bundles that have ranks, by their index in the placement group.
        self._bundles = {} if given is None else given_bundles(spec, given, chosen)
        self._caller_has_group = ray.is_initialized() and ray.util.get_current_placement_group()
        self._ours: RayReservation | None = None
        self._owner: PooledActor | None = None
        #: A caller that is itself an actor or task with a GPU brings that GPU to its rank.
        self._brought: dict[int, str] = {}
        if spec.driver_rank is not None and spec.device != "cpu" and ray.is_initialized():
            self._brought = dict(zip([spec.driver_rank], assigned_gpus(), strict=False))
        self._gpus = dict(self._brought)
        self._cpus: dict[int, float] = {}

    def _place(self) -> Mapping[int, str]:
        group = self._given or self._reserve()
        nodes = self._wait_for_nodes(group)
        slots = {index: bundle.ranks for index, bundle in self._bundles.items()}
        if self._ours:
            assigned = placement.assign_ranks([*self._bundles.values()], [*nodes.values()])
            slots = dict(enumerate(assigned))
        by_rank = {rank: nodes[index] for index, ranks in slots.items() for rank in ranks}
        driver = self._spec.driver_rank
        if driver is not None and by_rank[driver] != self._connection.node:
            raise unplaceable(
                f"driver_rank is {driver}, but its bundle of the placement group is not on "
                "the caller's node",
                (driver,),
            )
        for index, ranks in slots.items():
            cpus = self._bundles[index].resources.get("CPU", 0)
            self._cpus |= dict.fromkeys(ranks, cpus / len(ranks))
        self._check_nodes(by_rank)  # A draining node would never run the task that learns GPUs.
        self._learn_gpus(group, {i: self._wanting_gpus(i, ranks) for i, ranks in slots.items()})
        if self._spec.share_gpus:
            self._take_turns(by_rank)
        else:
            self._refuse_shared_gpus(by_rank)
        if driver is not None and driver in self._gpus:
            self.driver_gpu = _index_in_caller(self._gpus[driver], driver)
        return by_rank

    def _reserve(self) -> PlacementGroup:
        """A supervisor's groups share one placement group, for as long as it is sound."""
        if (scope := self.scope) is None:
            self._ours = self._make_reservation()
            return self._ours.group
        with scope.lock:
            if isinstance(shared := scope.reservation, RayReservation) and shared.is_sound():
                self._ours, self._bundles = shared.share(), shared.bundles
            else:
                scope.reservation = None
                if shared:
                    shared.release()
                self._ours = self._make_reservation()
                scope.reservation = None if scope.closed else self._ours.share()
        return self._ours.group

    def _make_reservation(self) -> RayReservation:
        nodes, here = list(self._nodes.values()), self._connection.node
        embedded = self._connection.embedded is not None
        each = placement.resources_per_rank(self._spec, nodes, self._resources, embedded=embedded)
        bundles = placement.plan(
            self._spec, each, nodes, here, self._ranks_per_node, caller_has_gpu=bool(self._brought)
        )
        self._bundles = dict(enumerate(bundles))
        spread = self._ranks_per_node is not None
        if embedded and not placement.fits(bundles, nodes, here, spread):
            raise self._shortage(())  # It will never grow, so there is nothing to wait for.
        options: dict[str, Any] = {
            "bundles": [dict(bundle.resources) for bundle in bundles],
            "strategy": "STRICT_SPREAD" if spread else "PACK",
            "bundle_label_selector": [
                {"ray.io/node-id": here} if bundle.pinned else {} for bundle in bundles
            ],
        }
        made = self._reserve_by_owner(options) if in_worker() else None
        group = made or ray.util.placement_group(**options)
        owner, self._owner = self._owner, None
        return RayReservation(group, self._bundles, owner, self._pool, self._connection)

    def _reserve_by_owner(self, options: dict[str, Any]) -> PlacementGroup | None:
        self._owner = self._pool.take(self._connection.node, owner=True)
        asking = {0: self._owner.actor.reserve.remote(**options)}
        _, group = next(self._results(asking, lambda _: self._silence))
        if isinstance(group, PlacementGroup):
            return group
        ray.kill(self._owner.actor)  # The group can run without one.
        self._owner = None
        return None

    def _wait_for_nodes(self, group: PlacementGroup) -> dict[int, str]:
        while True:
            _, outcome = next(self._results({0: group.ready()}, self._shortage, usual=1))
            table = ray.util.placement_group_table(group)
            if isinstance(outcome, RayError) or table.get("state", "REMOVED") == "REMOVED":
                raise unplaceable("the placement group has been removed")
            nodes = {index: table["bundles_to_node_id"][index] for index in self._bundles}
            if all(nodes.values()):
                return nodes
            self._overdue = self._shortage(())  # It has lost a node and is being placed again.
            self._cancelled.wait(0.2)

    def _shortage(self, _pending: object) -> Diagnosis:
        asked = [bundle.resources for bundle in self._bundles.values()]
        nodes = list(live_nodes().values())
        text = placement.describe_shortage(asked, nodes, free_resources())
        wanted = sum(bundle.get("GPU", 0) for bundle in asked) + len(self._brought)
        if 0 < placement.count_gpus(nodes) < wanted and not (self._spec.share_gpus or self._given):
            text += ". With share_gpus=True, ranks share the GPUs that there are"
        if self._caller_has_group and self._given is None:
            text += (
                ". The caller is in a placement group itself, and this is a second one. To run the "
                "ranks in the caller's, use Ray(placement_group="
                "ray.util.get_current_placement_group(), bundles=[...])"
            )
        rules = (
            f", on {len(asked)} different nodes (ranks_per_node)" if self._ranks_per_node else ""
        )
        if any(bundle.pinned for bundle in self._bundles.values()):
            rules += ", with the driver rank's bundle on the caller's node"
        return unplaceable(f"Ray has not scheduled the placement group{rules}: {text}")

    def _wanting_gpus(self, index: int, ranks: tuple[int, ...]) -> tuple[int, ...]:
        others = tuple(rank for rank in ranks if rank not in self._brought)
        only_one = self._bundles[index].resources.get("GPU", 0) <= 1
        # In the caller's own bundle, that one is the caller's, and they can only be sharing it.
        return () if self._given and only_one and others != ranks else others

    def _learn_gpus(self, group: PlacementGroup, slots: Mapping[int, tuple[int, ...]]) -> None:
        """Only something that runs in a bundle is told its GPUs, which stay the bundle's after."""

        def overdue(indices: Collection[int]) -> Diagnosis:
            ranks = [rank for index in indices for rank in slots[index]]
            return unplaceable(
                f"Ray has not said which GPUs are reserved for {name_ranks(ranks)}. Other actors "
                "or tasks may be using all of those bundles' GPUs",
                ranks,
            )

        asking = {
            index: _assigned_gpus.options(
                num_gpus=_SLIVER if amount <= 1 else min(len(slots[index]), amount),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                runtime_env=self._pool.runtime_env,
            ).remote()
            for index, bundle in self._bundles.items()
            if (amount := bundle.resources.get("GPU"))
            and slots[index]
            and self._spec.device != "cpu"
        }
        for index, answer in self._results(asking, overdue):
            if isinstance(answer, RayError):
                raise unplaceable(
                    f"could not learn the GPUs of {name_ranks(slots[index])}: {last_line(answer)}",
                    slots[index],
                ) from answer
            in_order = sorted(answer, key=lambda gpu: (len(gpu), gpu))
            self._gpus |= zip(slots[index], in_order, strict=False)

    def _take_turns(self, nodes: Mapping[int, str]) -> None:
        """A node's ranks go round its GPUs, so the driver rank must be told which is its own."""
        if (driver := self._spec.driver_rank) is not None and driver not in self._brought:
            ranks = sorted(rank for rank, node in nodes.items() if node == nodes[driver])
            reserved = dict.fromkeys(self._gpus[rank] for rank in ranks if rank in self._gpus)
            self._gpus |= zip(ranks, itertools.cycle(reserved), strict=False)

    def _refuse_shared_gpus(self, nodes: Mapping[int, str]) -> None:
        owners: dict[tuple[str, str], int] = {}
        for rank, gpu in sorted(self._gpus.items()):
            if (first := owners.setdefault((nodes[rank], gpu), rank)) != rank:
                raise unplaceable(
                    f"Ray gave ranks {first} and {rank} the same GPU, {printable(gpu)}, and NCCL "
                    "needs one each: reserve whole GPUs, or set share_gpus=True",
                    (first, rank),
                )

    def _environ(self, ranks: Sequence[int], environ: dict[str, str]) -> dict[str, str]:
        # Empty for CPU ranks, so that they can't wander onto GPUs that Ray gave to others.
        environ = gpus.restrict(environ, (self._gpus[r] for r in ranks if r in self._gpus))
        # Ray sets 1 for our actor, which has no CPU. Any other value is the user's.
        asked = (self._pool.runtime_env or {}).get("env_vars", {})
        if environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in asked:
            cpus = int(min(self._cpus[rank] for rank in ranks))
            if cpus or not self._connection.embedded:
                environ["OMP_NUM_THREADS"] = str(max(cpus, 1))
            elif not self._connection.embedded.inherited("OMP_NUM_THREADS"):
                del environ["OMP_NUM_THREADS"]  # The agent shares out the host, as for `Local`.
        return environ

    def _unplace(self, failed: bool) -> None:
        if self._ours is not None:
            self._ours.release()
        # One that has not answered may yet make a placement group, which must go with it.
        if self._owner:
            ray.kill(self._owner.actor)


def _index_in_caller(gpu: str, rank: int) -> int:
    """The caller may have initialised CUDA, so what it sees can't be changed."""
    variable = gpus.deciding_variable(os.environ)
    visible = os.environ.get(variable)
    if (index := gpus.index_of(gpu, visible)) is None:
        raise unplaceable(
            f"Ray reserved GPU {printable(gpu)} for the driver rank, but the caller's "
            f"{variable} is {visible!r}: give it the value that its node's Ray has",
            (rank,),
        )
    return index
