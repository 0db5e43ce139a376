"""Checks the caller's own placement group against the group that is to run in it."""

from collections.abc import Sequence

import ray
from ray.util.placement_group import PlacementGroup

from ....model.errors import SpecError
from ....model.spec import GroupSpec
from ....model.text import name_ranks
from ..placement import Bundle


def given_bundles(
    spec: GroupSpec, group: PlacementGroup, chosen: Sequence[int] | None
) -> dict[int, Bundle]:
    """The bundles that have ranks, by their index. `chosen` has an index for each rank."""
    if not ray.is_initialized() or group.is_empty:
        raise SpecError("placement_group does not belong to a cluster that this process is on")
    asked = group.bundle_specs
    slots: dict[int, list[int]] = {}
    for rank, index in enumerate(_indices(spec.world_size, len(asked), chosen)):
        slots.setdefault(index, []).append(rank)
    bundles = {index: Bundle(tuple(ranks), asked[index]) for index, ranks in slots.items()}
    without = [r for b in bundles.values() if not b.resources.get("GPU") for r in b.ranks]
    on_gpus = spec.device == "cuda" or (spec.device == "auto" and len(without) < spec.world_size)
    if on_gpus and without:
        raise SpecError(
            f"placement_group has no GPU for {name_ranks(without)}: give every rank's bundle one, "
            'or set device="cpu"'
        )
    if not (on_gpus and spec.share_gpus):
        for index, bundle in bundles.items():
            _check_room(index, bundle, "GPU" if on_gpus else "CPU")
    return bundles


def _indices(world_size: int, count: int, chosen: Sequence[int] | None) -> Sequence[int]:
    if chosen is None:
        if count == world_size:
            return range(count)
        hint = "Say which bundle each rank runs in with bundles=[...]"
        if count == world_size + 1:
            hint += f", such as bundles=range(1, {count}) where Ray Serve or Tune holds bundle 0"
        raise SpecError(
            f"placement_group has {count} bundles, but world_size is {world_size}. {hint}"
        )
    if len(chosen) != world_size:
        raise SpecError(
            f"bundles has length {len(chosen)}, but world_size is {world_size}: "
            "it needs one index for each rank"
        )
    if max(chosen) >= count:
        raise SpecError(f"bundles has {max(chosen)}, but placement_group's last is {count - 1}")
    return chosen


def _check_room(index: int, bundle: Bundle, resource: str) -> None:
    amount = bundle.resources.get(resource, 0)
    if len(bundle.ranks) > max(amount, 1):
        raise SpecError(
            f"bundles names bundle {index} more than once, for {name_ranks(bundle.ranks)}, but it "
            f"has {amount:g} {resource}: it needs one for each rank"
            + (", unless share_gpus is set" if resource == "GPU" else "")
        )
