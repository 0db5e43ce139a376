"""The two launchers that use Ray, and the checks on their arguments."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from ...model.errors import SpecError
from ...model.spec import GroupSpec, check_count
from ..base import Launcher, Lease
from .address import check_address

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.util.placement_group import PlacementGroup

    from .actor_pool import ActorPool

_LEAST_AMOUNT = 0.0001  # Ray's resolution.


@dataclass(eq=False, kw_only=True)
class _OnRay(Launcher):
    runtime_env: Mapping[str, Any] | None = None
    _pool: "ActorPool | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.runtime_env is not None and not isinstance(self.runtime_env, Mapping):
            raise SpecError(f"runtime_env must be a mapping, not {self.runtime_env!r}")

    def _agents(self) -> "ActorPool":
        from .actor_pool import ActorPool

        with self._lock:
            if self._pool is None:
                self._pool = ActorPool(self.runtime_env, is_held=lambda: self._holders > 0)
            return self._pool

    def _close_idle(self) -> None:
        if self._pool is not None:
            self._pool.close_idle()


@dataclass(eq=False)
class Ray(_OnRay):
    """Runs ranks on the Ray cluster that the caller is connected to, or the one at `address`.

    `address` is "host:port", "auto", or "local" for an embedded cluster. Each rank reserves
    `resources_per_rank`, by default a GPU or a CPU, with `ranks_per_node` on a node. Or rank i runs
    in bundle `bundles[i]` (by default i) of the caller's `placement_group`, which is never removed.
    `runtime_env` is for the agents, and so for the ranks. See also `Launcher`.
    """

    address: str | None = None
    _: KW_ONLY
    placement_group: "PlacementGroup | None" = None
    bundles: Sequence[int] | None = None
    ranks_per_node: int | None = None
    resources_per_rank: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.address)
        if self.ranks_per_node is not None:
            check_count("ranks_per_node", self.ranks_per_node)
        if self.resources_per_rank is not None:
            _check_resources(self.resources_per_rank)
        if self.bundles is not None:
            self.bundles = _checked_bundles(self.bundles)
            if self.placement_group is None:
                raise SpecError("bundles needs placement_group, whose bundles it names")
        if self.placement_group is None:
            return
        if not _is_instance(self.placement_group, "ray.util.placement_group", "PlacementGroup"):
            raise SpecError(
                f"placement_group must be a Ray placement group, not {self.placement_group!r}"
            )
        for name in ("ranks_per_node", "resources_per_rank"):
            if getattr(self, name) is not None:
                raise SpecError(f"give {name} or placement_group, not both: its bundles decide")

    def _lease(self, spec: GroupSpec) -> Lease:
        from .bundles.lease import BundleLease

        resources = self.resources_per_rank or {}
        asked = self.placement_group, self.bundles, self.ranks_per_node, resources
        return BundleLease(spec, self._agents(), self.address, asked)


@dataclass(eq=False)
class RayActors(_OnRay):
    """Runs ranks in the caller's own actors: `handles`, in rank order, without `driver_rank`.

    With `kill`, an abort kills the actors that had become ranks; a clean close never does.
    `runtime_env` is for the agents. Bad arguments raise `SpecError`.
    """

    handles: "Sequence[ActorHandle[Any]]"
    _: KW_ONLY
    kill: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.handles, list | tuple):
            raise SpecError(f"handles must be a list of Ray actor handles, not {self.handles!r}")
        if not isinstance(self.kill, bool):
            raise SpecError(f"kill must be True or False, not {self.kill!r}")
        if self.preload:
            raise SpecError("preload has no effect on actors: import the modules in the actor")
        self.handles = tuple(self.handles)
        seen: dict[object, int] = {}
        for index, handle in enumerate(self.handles):
            if not _is_instance(handle, "ray.actor", "ActorHandle"):
                raise SpecError(f"handles[{index}] must be a Ray actor handle, not {handle!r}")
            if (first := seen.setdefault(handle, index)) != index:
                raise SpecError(
                    f"handles[{first}] and handles[{index}] are one actor, which can host one rank"
                )

    def _lease(self, spec: GroupSpec) -> Lease:
        from .actors import ActorLease

        return ActorLease(spec, self._agents(), self.handles, kill=self.kill)


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing Ray: nobody has one of its objects unless it is imported already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _checked_bundles(bundles: object) -> tuple[int, ...]:
    if not isinstance(bundles, list | tuple | range) or not bundles:
        raise SpecError(f"bundles must be a list with an index for each rank, not {bundles!r}")
    for rank, index in enumerate(bundles):
        if isinstance(index, bool) or not isinstance(index, int) or index < 0:
            raise SpecError(f"bundles[{rank}] must be a bundle's index, from 0 up, not {index!r}")
    return tuple(bundles)


def _check_resources(resources: object) -> None:
    if not isinstance(resources, Mapping):
        raise SpecError(f"resources_per_rank must map names to amounts, not {resources!r}")
    for name, amount in resources.items():
        if not isinstance(name, str) or not name or name == "bundle":
            raise SpecError(f"resources_per_rank has {name!r}, which is not a resource's name")
        number = isinstance(amount, int | float) and not isinstance(amount, bool)
        if not number or not (amount == 0 or _LEAST_AMOUNT <= amount < math.inf):
            raise SpecError(
                f"resources_per_rank[{name!r}] must be 0, or a number from {_LEAST_AMOUNT} up, "
                f"not {amount!r}"
            )
    if resources.get("GPU", 1) not in (0, 1):
        raise SpecError(
            "resources_per_rank['GPU'] must be 0 or 1: a rank has one whole GPU, "
            "unless GroupSpec.share_gpus lets it share one"
        )
