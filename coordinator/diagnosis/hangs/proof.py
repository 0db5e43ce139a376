"""Proves that waits can never end.

Every rank that stands still begins as lost. Whatever could end given the ranks that are not lost
frees its rank, and so on. What is left can never end. Each edge is looked at a few times at most.
"""

from collections import defaultdict
from collections.abc import Collection

from ..evidence import Evidence
from .needs import Need
from .waits import Waits


def may_act(waits: Waits, rank: int) -> bool:
    """Whether something besides its main thread could issue an operation, for all that is known.

    A thread that only other ranks can free can't, until they have.
    """
    seen = waits.evidence[rank]
    if not (seen.view and seen.log) or seen.view.background:
        return True
    return not all(wait.used and wait.can_be_judged for wait in waits.of_threads(rank))


def is_weak_doubt(seen: Evidence) -> bool:
    """Whether that is only threads that have never communicated."""
    return bool(seen.view and seen.view.weak_doubt and seen.log and not seen.log.other_waits)


def uses_messages(waits: Waits) -> bool:
    """Whether any rank has used peer messages, whose handlers run even while a rank waits."""
    return any(seen.view and seen.view.uses_messages for seen in waits.evidence.values())


def never_end(
    waits: Waits, standing: Collection[int], finished: Collection[int], helpers: Collection[int]
) -> set[int]:
    """The ranks of `standing` that wait only for each other, or for `finished` ranks.

    `helpers` may be blocked themselves, but have threads that could free the rest.
    """
    store = waits.matcher.store
    blocked = {
        rank: wait.need
        for rank, wait in waits.blocked.items()
        if rank in standing and wait.need and wait.can_be_judged
    }
    if store in blocked.values() and _anyone_else_may_set_a_key(waits):
        blocked = {rank: need for rank, need in blocked.items() if need is not store}
    parked = [rank for rank in waits.through if rank in standing and _is_parked(waits, rank)]
    hosts: dict[int, list[Need]] = {rank: [] for rank in (*finished, *parked)}
    hosts |= {rank: [need] for rank, need in blocked.items()}
    hosts = {
        rank: [*needs, *waits.in_flight(rank), *(w.need for w in waits.of_threads(rank) if w.need)]
        for rank, needs in hosts.items()
        if rank not in helpers
    }
    devices = {
        rank: [wait.need for wait in bound if wait.need]
        for rank, bound in waits.bound.items()
        if (rank in standing or rank in finished) and all(wait.can_be_judged for wait in bound)
    }
    confined = {rank for rank in waits.confined if rank not in helpers}
    ending = _free(hosts, devices, confined, set(blocked.values()))
    stuck = {rank for rank, need in blocked.items() if need not in ending}
    return stuck | (hosts.keys() & parked) | {rank for rank in devices if rank in standing}


def _is_parked(waits: Waits, rank: int) -> bool:
    view = waits.evidence[rank].view
    return bool(view and view.is_parked and not view.is_idle and not may_act(waits, rank))


def _anyone_else_may_set_a_key(waits: Waits) -> bool:
    """A child of a rank's might. And if all wait on the store, they expect it from outside."""
    has_children = any(not c.passive for seen in waits.evidence.values() for c in seen.children)
    return has_children or not waits.suspects(waits.matcher.store)


def _free(
    hosts: dict[int, list[Need]],
    devices: dict[int, list[Need]],
    confined: set[int],
    more: set[Need],
) -> set[Need]:
    """Takes out of `hosts` and `devices` each rank of which a need can end. Returns those needs."""

    def is_lost(rank: int, need: Need) -> bool:
        if rank in need.late:
            return rank in devices
        return rank in hosts or (need.queued and rank in devices and rank in confined)

    holders: dict[Need, list[tuple[dict[int, list[Need]], int]]] = {need: [] for need in more}
    for lost in (hosts, devices):
        for rank, needs in lost.items():
            for need in needs:
                holders.setdefault(need, []).append((lost, rank))
    watchers: dict[int, list[Need]] = defaultdict(list)
    missing: dict[Need, set[int]] = {}
    work: list[Need] = []
    for need in holders:
        awaited = need.awaited
        gone = {rank for rank in awaited if is_lost(rank, need)}
        if need.doubtful or not gone or (need.any_one and len(gone) < len(awaited)):
            work.append(need)
        else:
            missing[need] = gone
            for rank in gone:
                watchers[rank].append(need)
    while work:
        for lost, rank in holders[work.pop()]:
            for need in watchers[rank] if lost.pop(rank, None) is not None else ():
                if need in missing and not is_lost(rank, need):
                    missing[need].discard(rank)
                    if need.any_one or not missing[need]:
                        del missing[need]
                        work.append(need)
    return holders.keys() - missing.keys()
