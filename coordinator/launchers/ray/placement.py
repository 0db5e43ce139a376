"""Decides which bundles to ask Ray for and which ranks go in them. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...model.spec import GroupSpec
from ...model.text import printable, shorten

Resources = Mapping[str, float]
_NODES_SHOWN = 8
#: Ray counts resources in parts this small.
_PARTS = 10_000
#: Ray refuses an empty bundle, and every node has memory.
_PLACEHOLDER = {"memory": 1.0}


class Node(NamedTuple):
    id: str
    #: Unique in the cluster.
    name: str
    #: An IP address or a host name: whatever the node was started with.
    address: str
    total: Resources
    #: Ray is about to remove it, and places nothing new on it.
    draining: bool = False


class Bundle(NamedTuple):
    """Ranks that must share a node."""

    ranks: tuple[int, ...]
    resources: Resources
    #: It has the driver rank, so it belongs on the caller's node.
    pinned: bool = False


def name_nodes(records: Sequence[tuple[str, str, str, Resources]]) -> dict[str, Node]:
    """From (id, host name, address, resources). A host name is used where it tells nodes apart."""
    hosts = Counter(host for _, host, _, _ in records)
    addresses = Counter(address for _, _, address, _ in records)
    nodes = {}
    for id, host, address, total in records:
        other = address if addresses[address] == 1 else f"{host}/{id[:8]}"
        nodes[id] = Node(id, printable(host if hosts[host] == 1 else other), address, total)
    return nodes


def resources_per_rank(
    spec: GroupSpec, nodes: Sequence[Node], given: Resources, *, embedded: bool
) -> Resources:
    any_gpu = any(node.total.get("GPU") for node in nodes)
    if given.get("GPU", spec.device == "cuda" or (spec.device == "auto" and any_gpu)):
        default = {"GPU": 1.0}
    else:
        # Nobody shares an embedded cluster, so like `Local` it takes more ranks than cores.
        default = {} if embedded else {"CPU": 1.0}
    return {name: amount for name, amount in {**default, **given}.items() if amount}


def plan(
    spec: GroupSpec,
    each: Resources,
    nodes: Sequence[Node],
    here: str,
    ranks_per_node: int | None,
    *,
    caller_has_gpu: bool = False,
) -> list[Bundle]:
    """The largest bundles that the cluster has room for, up to a tensor-parallel group each.

    Room is judged by what nodes have, not by what is free: waiting for a node, and saying so, is
    better than quietly splitting a group whose traffic is the heaviest.
    """
    # The caller is running already, often on a head that offers no CPU. At most it needs a GPU.
    for_driver = () if caller_has_gpu else ("GPU",)
    nodes = [node for node in nodes if not node.draining]
    if spec.share_gpus and each.get("GPU") and 0 < count_gpus(nodes) < spec.world_size:
        return _sharing(spec, each, for_driver, nodes, here, ranks_per_node)
    bundles_of = partial(_bundles, spec, each, for_driver)
    if ranks_per_node is not None:
        return bundles_of(ranks_per_node)
    whole = spec.tensor_parallel
    sizes = [size for size in range(whole, 0, -1) if whole % size == 0]
    for size in sizes:
        if fits(bundles := bundles_of(size), nodes, here):
            return bundles
    # Too small a cluster. An autoscaler may add nodes like the largest that it has.
    most = max((_copies(each, node.total) for node in nodes), default=0)
    return bundles_of(next((size for size in sizes if size <= most), 1))


def count_gpus(nodes: Iterable[Node]) -> int:
    return int(sum(node.total.get("GPU", 0) for node in nodes if not node.draining))


def _sharing(
    spec: GroupSpec,
    each: Resources,
    for_driver: Sequence[str],
    nodes: Sequence[Node],
    here: str,
    ranks_per_node: int | None,
) -> list[Bundle]:
    """Bundles with the largest fraction of a GPU for each rank that the cluster has room for."""
    held = "GPU" not in for_driver  # The caller has one already, which Ray gives to nobody else.
    spare, wanting = count_gpus(nodes) - held, spec.world_size - held
    if not spare:  # Every rank joins the caller on its GPU.
        rest = {name: amount for name, amount in each.items() if name != "GPU"}
        return _bundles(spec, rest, (), spec.world_size)

    def bundles_for(sharers: int) -> list[Bundle]:
        fraction = max(_PARTS // sharers, 1) / _PARTS
        # Ray cuts a fraction from a single GPU, so bundles of one rank leave the least unused.
        return _bundles(spec, {**each, "GPU": fraction}, for_driver, ranks_per_node or 1)

    fewest, spread = math.ceil(wanting / spare), ranks_per_node is not None
    choices = map(bundles_for, range(fewest, min(wanting, ranks_per_node or fewest) + 1))
    return next((b for b in choices if fits(b, nodes, here, spread)), bundles_for(fewest))


def _bundles(
    spec: GroupSpec, each: Resources, for_driver: Sequence[str], size: int
) -> list[Bundle]:
    bundles = []
    for first in range(0, spec.world_size, size):
        ranks = tuple(range(first, min(first + size, spec.world_size)))
        pinned = spec.driver_rank in ranks
        counts = {name: len(ranks) - (pinned and name not in for_driver) for name in each}
        resources = {name: each[name] * count for name, count in counts.items() if count}
        bundles.append(Bundle(ranks, _whole_above_one(resources) or _PLACEHOLDER, pinned))
    return bundles


def _whole_above_one(resources: Resources) -> Resources:
    """Ray takes fractions only below 1."""
    rounded = {name: round(x, 4) for name, x in resources.items()}
    return {name: math.ceil(x) if x > 1 else x for name, x in rounded.items()}


def _copies(asked: Resources, has: Resources) -> float:
    return min((round(has.get(name, 0) / x, 6) // 1 for name, x in asked.items()), default=math.inf)


def fits(bundles: Sequence[Bundle], nodes: Sequence[Node], here: str, spread: bool = False) -> bool:
    """Whether an idle cluster has room. With `spread`, each bundle needs a node of its own."""
    if spread and len(bundles) > len(nodes):
        return False
    room = {node.id: dict(node.total) for node in nodes}
    for bundle in bundles:
        if bundle.pinned:
            if _copies(bundle.resources, room.get(here, {})) < 1:
                return False
            for name, amount in bundle.resources.items():
                room[here][name] -= amount
    rest = [bundle for bundle in bundles if not bundle.pinned]
    most = 1 if spread else math.inf
    copies = (min(_copies(rest[0].resources, has), most) for has in room.values())
    return not rest or sum(copies) >= len(rest)


def assign_ranks(bundles: Sequence[Bundle], nodes: Sequence[str]) -> list[tuple[int, ...]]:
    """The ranks for each bundle, given where Ray put it, so that neighbours share a node.

    Only bundles of equal size trade places, and the pinned one stays.
    """
    size = len(bundles[0].ranks)
    free = [i for i, b in enumerate(bundles) if not b.pinned and len(b.ranks) == size]
    pinned = [nodes[i] for i, bundle in enumerate(bundles) if bundle.pinned]
    order = {node: place for place, node in enumerate(dict.fromkeys([*pinned, *nodes]))}
    slots = [bundle.ranks for bundle in bundles]
    for index, source in zip(sorted(free, key=lambda i: order[nodes[i]]), free, strict=True):
        slots[index] = bundles[source].ranks
    return slots


def describe_shortage(
    asked: Sequence[Resources], nodes: Sequence[Node], free: Mapping[str, Resources]
) -> str:
    """What was asked for, against what each node has free."""
    asked = [bundle for bundle in asked if bundle != _PLACEHOLDER]
    draining = shorten(", ".join(node.name for node in nodes if node.draining))
    aside = f"; Ray is draining {draining}, and places nothing there" if draining else ""
    if not asked:
        return f"the cluster has {len(nodes)} node{'s' * (len(nodes) != 1)}{aside}"
    nodes = [node for node in nodes if not node.draining]
    kinds = Counter(_amounts(bundle) for bundle in asked)
    wanted = " and ".join(f"{count} x ({text})" for text, count in kinds.items())
    names = list(dict.fromkeys(name for bundle in asked for name in bundle))

    def amounts_free(node: Node) -> list[float]:
        return [free.get(node.id, {}).get(name, 0) for name in names]

    def line(node: Node) -> str:
        parts = (
            f"{amount:g} of {node.total.get(name, 0):g} {printable(name)}"
            for name, amount in zip(names, amounts_free(node), strict=True)
        )
        return f"{node.name} has {', '.join(parts)}"

    lines = [line(node) for node in sorted(nodes, key=amounts_free, reverse=True)[:_NODES_SHOWN]]
    if len(nodes) > _NODES_SHOWN:
        lines.append(f"{len(nodes) - _NODES_SHOWN} more nodes have no more")
    return f"asked for {wanted}; free: {'; '.join(lines) or 'nothing'}{aside}"


def _amounts(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {printable(name)}" for name, amount in resources.items())
