"""The lease of the `Ray` launcher: a placement group decides the nodes and the GPUs."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...protocol.errors import Diagnosis, FailureKind, SpecError
from ...protocol.spec import GroupSpec
from ...protocol.text import name_ranks, printable
from . import placement
from .connection import free_resources, in_worker, live_nodes
from .fleet import Fleet, Outpost
from .lease import RayLease, last_line
from .placement import Bundle, Resources
from .remote import assigned_gpus

#: Enough to learn which GPU a bundle has, while the caller's own actors use most of it.
_SLIVER = 0.0001
# Ray would otherwise start a new worker for each task that asks for a GPU.
_assigned_gpus: Any = ray.remote(num_cpus=0, max_calls=0, max_retries=0)(assigned_gpus)


class BundleLease(RayLease):
    def __init__(
        self,
        spec: GroupSpec,
        fleet: Fleet,
        address: str | None,
        *,
        given: PlacementGroup | None,
        ranks_per_node: int | None,
        resources: Resources,
    ) -> None:
        if spec.device == "cuda" and resources.get("GPU") == 0:
            raise SpecError('device is "cuda", but resources_per_rank reserves no GPU')
        super().__init__(spec, fleet, address)
        self._given = given
        self._ranks_per_node = ranks_per_node
        self._resources = resources
        self._bundles = [] if given is None else _given_bundles(spec, given)
        self._ours: PlacementGroup | None = None
        self._steward: Outpost | None = None
        #: A caller that is itself an actor or task with a GPU brings that GPU to its rank.
        self._brought: dict[int, str] = {}
        if spec.driver_rank is not None and spec.device != "cpu" and ray.is_initialized():
            self._brought = dict(zip([spec.driver_rank], assigned_gpus(), strict=False))
        self._gpus = dict(self._brought)
        self._cpus: dict[int, float] = {}

    def _place(self) -> Mapping[int, str]:
        group = self._given or self._reserve()
        nodes = self._wait_for_nodes(group)
        seats = [bundle.ranks for bundle in self._bundles]
        if group is self._ours:
            seats = placement.seat(self._bundles, nodes)
        by_rank = {rank: node for ranks, node in zip(seats, nodes, strict=True) for rank in ranks}
        driver = self._spec.driver_rank
        if driver is not None and by_rank[driver] != self._connection.node:
            raise Diagnosis(
                f"driver_rank is {driver}, but bundle {driver} of the placement group is not on "
                "the caller's node",
                FailureKind.PLACEMENT,
                (driver,),
            )
        for bundle, ranks in zip(self._bundles, seats, strict=True):
            self._cpus |= dict.fromkeys(ranks, bundle.resources.get("CPU", 0) / len(ranks))
        self._learn_gpus(group, [tuple(r for r in s if r not in self._brought) for s in seats])
        self._refuse_shared_gpus(by_rank)
        if driver is not None and driver in self._gpus:
            self.driver_gpu = _index_in_caller(self._gpus[driver], driver)
        return by_rank

    def _reserve(self) -> PlacementGroup:
        nodes, here = list(self._nodes.values()), self._connection.node
        embedded = self._connection.embedded is not None
        each = placement.resources_per_rank(self._spec, nodes, self._resources, embedded=embedded)
        self._bundles = placement.plan(
            self._spec, each, nodes, here, self._ranks_per_node, caller_has_gpu=bool(self._brought)
        )
        spread = self._ranks_per_node is not None
        if embedded and not placement.fits(self._bundles, nodes, here, spread):
            raise self._shortage(())  # It will never grow, so there is nothing to wait for.
        options: dict[str, Any] = {
            "bundles": [dict(bundle.resources) for bundle in self._bundles],
            "strategy": "STRICT_SPREAD" if spread else "PACK",
            "bundle_label_selector": [
                {"ray.io/node-id": here} if bundle.pinned else {} for bundle in self._bundles
            ],
        }
        made = self._reserve_by_steward(options) if in_worker() else None
        self._ours = made or ray.util.placement_group(**options)
        return self._ours

    def _reserve_by_steward(self, options: dict[str, Any]) -> PlacementGroup | None:
        self._steward = self._fleet.take(self._connection.node, steward=True)
        asking = {0: self._steward.actor.reserve.remote(**options)}
        _, group = next(self._results(asking, lambda _: self._silence))
        if isinstance(group, PlacementGroup):
            return group
        ray.kill(self._steward.actor)  # The group can run without one.
        self._steward = None
        return None

    def _wait_for_nodes(self, group: PlacementGroup) -> list[str]:
        while True:
            _, outcome = next(self._results({0: group.ready()}, self._shortage, usual=1))
            table = ray.util.placement_group_table(group)
            if isinstance(outcome, RayError) or table.get("state", "REMOVED") == "REMOVED":
                raise Diagnosis("the placement group has been removed", FailureKind.PLACEMENT)
            nodes = [table["bundles_to_node_id"][index] for index in range(len(self._bundles))]
            if all(nodes):
                return nodes
            self._overdue = self._shortage(())  # It has lost a node and is being placed again.
            self._unwanted.wait(0.2)

    def _shortage(self, _pending: object) -> Diagnosis:
        asked = [bundle.resources for bundle in self._bundles]
        text = placement.describe_shortage(asked, list(live_nodes().values()), free_resources())
        rules = (
            f", on {len(asked)} different nodes (ranks_per_node)" if self._ranks_per_node else ""
        )
        if any(bundle.pinned for bundle in self._bundles):
            rules += ", with the driver rank's bundle on the caller's node"
        return Diagnosis(
            f"Ray has not scheduled the placement group{rules}: {text}", FailureKind.PLACEMENT
        )

    def _learn_gpus(self, group: PlacementGroup, seats: Sequence[tuple[int, ...]]) -> None:
        """Only something that runs in a bundle is told its GPUs, which stay the bundle's after."""

        def overdue(indices: Collection[int]) -> Diagnosis:
            ranks = [rank for index in indices for rank in seats[index]]
            return Diagnosis(
                f"Ray has not said which GPUs are reserved for {name_ranks(ranks)}. Other actors "
                "or tasks may be using all of those bundles' GPUs",
                FailureKind.PLACEMENT,
                ranks,
            )

        asking = {
            index: _assigned_gpus.options(
                num_gpus=_SLIVER if amount <= 1 else len(seats[index]),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                runtime_env=self._fleet.runtime_env,
            ).remote()
            for index, bundle in enumerate(self._bundles)
            if (amount := bundle.resources.get("GPU"))
            and seats[index]
            and self._spec.device != "cpu"
        }
        for index, gpus in self._results(asking, overdue):
            if isinstance(gpus, RayError):
                raise Diagnosis(
                    f"could not learn the GPUs of {name_ranks(seats[index])}: {last_line(gpus)}",
                    FailureKind.PLACEMENT,
                    seats[index],
                ) from gpus
            in_order = sorted(gpus, key=lambda gpu: (len(gpu), gpu))
            self._gpus |= zip(seats[index], in_order, strict=False)

    def _refuse_shared_gpus(self, nodes: Mapping[int, str]) -> None:
        owners: dict[tuple[str, str], int] = {}
        for rank, gpu in sorted(self._gpus.items()):
            if (first := owners.setdefault((nodes[rank], gpu), rank)) != rank:
                raise Diagnosis(
                    f"Ray gave ranks {first} and {rank} the same GPU, {printable(gpu)}, and NCCL "
                    "needs one each: reserve whole GPUs",
                    FailureKind.PLACEMENT,
                    (first, rank),
                )

    def _environ(self, ranks: Sequence[int], environ: dict[str, str]) -> dict[str, str]:
        # Empty for CPU ranks, so that they can't wander onto GPUs that Ray gave to others.
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[r] for r in ranks if r in self._gpus)
        # Ray sets 1 for our actor, which has no CPU. Any other value is the user's.
        asked = (self._fleet.runtime_env or {}).get("env_vars", {})
        if environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in asked:
            cpus = int(min(self._cpus[rank] for rank in ranks))
            if cpus or not self._connection.embedded:
                environ["OMP_NUM_THREADS"] = str(max(cpus, 1))
            elif not self._connection.embedded.inherited("OMP_NUM_THREADS"):
                del environ["OMP_NUM_THREADS"]  # The agent shares out the host, as for `Local`.
        return environ

    def _unplace(self, failed: bool) -> None:
        if self._ours is not None:
            ray.util.remove_placement_group(self._ours)
        # One that has not answered may yet make a placement group, which must go with it.
        if self._steward and not (self._ours and self._fleet.keep(self._steward)):
            ray.kill(self._steward.actor)


def _index_in_caller(gpu: str, rank: int) -> int:
    """The caller may have initialised CUDA, so what it sees can't be changed."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (index := placement.index_of_gpu(gpu, visible)) is None:
        raise Diagnosis(
            f"Ray reserved GPU {printable(gpu)} for the driver rank, but the caller's "
            f"CUDA_VISIBLE_DEVICES is {visible!r}: give it the value that its node's Ray has",
            FailureKind.PLACEMENT,
            (rank,),
        )
    return index


def _given_bundles(spec: GroupSpec, group: PlacementGroup) -> list[Bundle]:
    if not ray.is_initialized() or group.is_empty:
        raise SpecError("placement_group does not belong to a cluster that this process is on")
    asked = group.bundle_specs
    if len(asked) != spec.world_size:
        raise SpecError(
            f"placement_group has {len(asked)} bundles, but world_size is {spec.world_size}: "
            "it needs one for each rank"
        )
    without = [rank for rank, bundle in enumerate(asked) if not bundle.get("GPU")]
    mixed = spec.device == "auto" and len(without) < len(asked)
    if without and (spec.device == "cuda" or mixed):
        raise SpecError(
            f"placement_group has no GPU for {name_ranks(without)}: give every bundle one, "
            'or set device="cpu"'
        )
    return [Bundle((rank,), bundle) for rank, bundle in enumerate(asked)]
