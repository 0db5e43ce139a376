"""Who waits for whom, and which of those waits can never end.

Every doubt is settled toward "it can end": a wait that the evidence does not pin down has no
`Need`, and a rank without one counts as free to help the others.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from .. import stacks
from ..evidence import LAUNCHES, OTHER, AllEvidence, Collective, Evidence, RankView, Route

#: A member may get through one of these while others have yet to enter it.
_ROOTED = frozenset({"broadcast", "gather", "reduce", "scatter"})


class Need(NamedTuple):
    """One thing that a rank may be blocked on."""

    #: The ranks that have yet to act. Empty when all have, and the operation is under way.
    absent: frozenset[int]
    #: One of them may be enough, as for a recv from any source.
    any_one: bool = False
    collective: Collective | None = None

    def never_ends(self, lost: Collection[int]) -> bool:
        gone = [rank in lost for rank in self.absent]
        return bool(gone) and (all(gone) if self.any_one else any(gone))


#: By rank. A rank is blocked on one of its needs; with several, we don't know which.
Needs = Mapping[int, tuple[Need, ...]]


def pending(seen: Evidence) -> list[Collective]:
    return [entry for entry in seen.view.collectives if not entry.done] if seen.view else []


def name_collective(entry: Collective, view: RankView | None) -> str:
    """`#3 of group 'tp'`."""
    communicator = view.communicators.get(entry.group) if view else None
    return f"#{entry.sequence} of group {communicator.label if communicator else entry.group!r}"


def _may_be_absent(seen: Evidence | None, entry: Collective) -> bool:
    if seen is None or seen.view is None or not seen.view.recorded:
        return True
    theirs = seen.view.communicators.get(entry.group)
    return theirs is not None and theirs.issued is not None and theirs.issued < entry.sequence


def _launched(seen: Evidence | None, key: str) -> int:
    known = seen.view.communicators if seen and seen.view else {}
    communicator = known.get(key + LAUNCHES) or known.get(key)
    return (communicator and communicator.issued) or 0


def _for_collective(rank: int, view: RankView, entry: Collective, evidence: AllEvidence) -> Need:
    communicator = view.communicators.get(entry.group)
    others = (other for other in communicator.members if other != rank) if communicator else ()
    absent = frozenset(other for other in others if _may_be_absent(evidence.get(other), entry))
    if entry.group.startswith("nccl"):  # A member may have entered it by replaying a CUDA graph.
        own = _launched(evidence[rank], entry.group) or math.inf
        absent = frozenset(r for r in absent if _launched(evidence.get(r), entry.group) < own)
    return Need(absent, entry.op in _ROOTED, entry)


def _for_receives(rank: int, view: RankView, evidence: AllEvidence) -> Need:
    """On NCCL. A send may be buffered, but no receive ends before its sender has begun."""

    def is_behind(route: Route, count: int) -> bool:
        theirs = (seen := evidence.get(route[1])) and seen.view and seen.view.transfers
        return isinstance(theirs, dict) and theirs.get(route, 0) < count

    ours = (view.transfers or {}).items()
    return Need(frozenset(r[1] for r, count in ours if r[2] == rank and is_behind(r, count)))


def _for_entry(rank: int, view: RankView, entry: Collective, evidence: AllEvidence) -> Need:
    if entry.group.startswith("nccl") and entry.group.endswith(OTHER):
        return _for_receives(rank, view, evidence)
    return _for_collective(rank, view, entry, evidence)


def _has_group(view: RankView, name: str) -> bool:
    return any(made.name == name or not name for made in view.communicators.values())


def _for_transfer(rank: int, view: RankView, evidence: AllEvidence) -> Need:
    assert view.wait
    for peer in view.wait.peers:
        seen = evidence.get(peer)
        if seen is None or seen.view is None:
            continue
        if seen.view.recorded and not _has_group(seen.view, view.wait.name):
            return Need(frozenset())  # The other end is a process outside our group.
        theirs = seen.view.wait
        if theirs and {theirs.op, view.wait.op} == stacks.TRANSFERS and rank in theirs.peers:
            return Need(frozenset())
    return Need(frozenset(view.wait.peers), any_one=True)


def _came_to_make(seen: Evidence | None, name: str) -> bool:
    if seen is None or seen.view is None:
        return False
    return stacks.waits_in(seen) in stacks.MAKING_A_GROUP or _has_group(seen.view, name)


def _needs_of(rank: int, evidence: AllEvidence) -> Iterator[Need]:
    seen = evidence[rank]
    view, op = seen.view, stacks.waits_in(seen)
    if view is None or not view.recorded:
        return
    if op in stacks.COLLECTIVES:
        if view.collectives and not (last := view.collectives[-1]).done:
            yield _for_collective(rank, view, last, evidence)
    elif op in stacks.ON_HANDLES and pending(seen):
        for entry in pending(seen):
            yield _for_entry(rank, view, entry, evidence)
        # The handle may as well be that of an isend or irecv.
        for used in view.communicators.values():
            if used.p2p:
                yield Need(frozenset(used.members) - {rank}, any_one=True)
    elif view.wait and op in stacks.TRANSFERS:
        yield _for_transfer(rank, view, evidence)
    elif view.wait and op in stacks.MAKING_A_GROUP:
        name, peers = view.wait.name, view.wait.peers
        yield Need(frozenset(p for p in peers if not _came_to_make(evidence.get(p), name)))


def needs(evidence: AllEvidence) -> dict[int, tuple[Need, ...]]:
    return {rank: found for rank in evidence if (found := tuple(_needs_of(rank, evidence)))}


def in_flight(evidence: AllEvidence) -> dict[int, tuple[Need, ...]]:
    """What each rank's unfinished collectives need, whether or not it waits for them."""
    return {
        rank: tuple(_for_entry(rank, seen.view, entry, evidence) for entry in pending(seen))
        for rank, seen in evidence.items()
        if seen.view
    }


def needs_through_threads(evidence: AllEvidence) -> dict[int, tuple[Need, ...]]:
    flying = in_flight(evidence)
    return {rank: found for rank, found in flying.items() if stacks.waits_through(evidence[rank])}


def slow_gpus(evidence: AllEvidence) -> set[int]:
    """Ranks whose GPU has not reached their first unfinished collective, as another's has."""
    firsts = {rank: entries[0] for rank, seen in evidence.items() if (entries := pending(seen))}
    reached = {entry[:2] for entry in firsts.values() if entry.started}
    return {rank for rank, entry in firsts.items() if not entry.started and entry[:2] in reached}


def deadlocked(
    waits: Needs, finished: Collection[int], helpers: Collection[int], flying: Needs | None = None
) -> set[int]:
    """The largest set of ranks that wait only for each other or for `finished` ranks.

    `helpers` may be blocked themselves, but have other threads that could free the rest. So could
    a callback on a collective in `flying`, if that can still end.
    """
    lost = (set(waits) - set(helpers)) | set(finished)
    holds = {rank: (*waits.get(rank, ()), *(flying or {}).get(rank, ())) for rank in lost}
    while freed := {r for r in lost if not all(need.never_ends(lost) for need in holds[r])}:
        lost -= freed
    return {rank for rank, found in waits.items() if all(need.never_ends(lost) for need in found)}


def awaited(waits: Needs, starts: Collection[int]) -> set[int]:
    """Everyone that `starts` wait for, directly or through others."""
    found: set[int] = set()
    edge = set(starts)
    while edge:
        absent = {need.absent for rank in edge for need in waits.get(rank, ())}
        edge = set().union(*absent) - found
        found |= edge
    return found


def cycle_members(waits: Needs, stuck: Collection[int]) -> set[int]:
    """The ranks of a cycle, without those that merely wait for it."""
    ranks = set(stuck)
    while (kept := {r for w in ranks for n in waits[w] for r in n.absent & ranks}) != ranks:
        ranks = kept
    return ranks
