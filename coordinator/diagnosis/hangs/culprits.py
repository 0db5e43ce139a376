"""Whom to blame for a deadlock.

Ranks that follow one program never wait in a circle. So if one rank has left the program, it is on
every cycle of waits. A rank that has finished counts as waiting for the others to finish too.
Where several ranks are on every cycle, the culprit is the one that a third rank shows to have
jumped ahead; or else the one whose call sites are unlike the others'; or else the one with the
least company.
"""

from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from ...model.text import group_ranks, minority
from ..operations import COLLECTIVE, STORE, Completion, Operation, meeting
from .parting import has_shifted
from .sites import site_lines
from .waits import Waits

_Graph = dict[Hashable, list[Hashable]]
_END = "the end of the step"
#: Each rank of a cycle costs a pass over the graph. A longer one has no single culprit to find.
_LONGEST_CYCLE = 8
#: The company of a rank that has finished: it is to blame if half of the members have entered.
_FINISHED = 0.49


class Culprits(NamedTuple):
    """Who is to blame for a deadlock, and how sure that is."""

    ranks: tuple[int, ...]
    #: The ranks on cycles, without those that merely wait for one.
    core: frozenset[int]
    #: Nothing tells these ranks apart, though they are on different sides.
    tie: bool = False
    #: Ranks that are still at work may yet show which side is the smaller.
    provisional: bool = False


def blame(waits: Waits, stuck: Collection[int], finished: Collection[int]) -> Culprits:
    ranks = {*stuck, *finished}
    graph: _Graph = {_END: list(stuck), **{rank: [_END] for rank in finished}}
    for rank in stuck:
        need = wait.need if (wait := waits.of(rank)) else None
        graph[rank] = [need] if need else []
        if need and need not in graph:
            graph[need] = list(waits.suspects(need) & ranks)
    graph = _reversed(_cyclic(_reversed(_cyclic(graph))))
    core = frozenset(node for node in graph if isinstance(node, int))
    cycle = [node for node in _short_cycle(graph) if isinstance(node, int)]
    few = cycle if len(cycle) <= _LONGEST_CYCLE else []
    if not (candidates := [rank for rank in few if not _cyclic(graph, without=rank)]):
        return _by_sides(waits, core or frozenset(stuck), finished)
    if len(candidates) == 1:
        # Against several that have finished, a lone waiter may only be the first of its side.
        early = not core.isdisjoint(finished) and _at_work(waits, candidates, ranks)
        return Culprits((candidates[0],), core, provisional=bool(early))
    waiters = [rank for rank in candidates if rank not in finished]
    ahead = [x for x in waiters if any(_has_overtaken(waits, x, y) for y in waiters if y != x)]
    shifted = [rank for rank in waiters if has_shifted(waits.matcher.logs, rank)]
    for odd in (ahead, shifted, [rank for rank in waiters if _has_a_site_of_its_own(waits, rank)]):
        if len(odd) == 1:
            return Culprits((odd[0],), core)
    if all(len(_waited(waits, rank)) > 1 for rank in candidates):
        # Each is where other ranks are too, so either may have skipped the other's operation.
        return Culprits(tuple(sorted(candidates)), core, True)
    company = {r: _FINISHED if r in finished else _company(waits, r, ranks) for r in candidates}
    least = tuple(sorted(r for r in candidates if company[r] == min(company.values())))
    return Culprits(least, core, len(least) > 1, bool(_at_work(waits, candidates, ranks)))


def _absent(waits: Waits, rank: int) -> frozenset[int]:
    wait = waits.of(rank)
    if not (wait and wait.need and wait.used):
        return frozenset()
    return waits.matcher.absent(rank, wait.operation)[0] | wait.need.late


def _at_work(waits: Waits, ranks: Iterable[int], held: Collection[int]) -> set[int]:
    """Those that `ranks` wait for, and that may still come."""
    one_each = {wait.need: rank for rank in ranks if (wait := waits.of(rank))}
    absent = set().union(*(_absent(waits, rank) for rank in one_each.values()))
    others = (waits.evidence[rank] for rank in absent.difference(held) if rank in waits.evidence)
    return {each.rank for each in others if not each.view or not each.view.is_idle}


def _waited(waits: Waits, rank: int) -> dict[int, Operation]:
    """The ranks that have waited in this one's collective, with their entries of it.

    To have issued it is not enough: ranks may begin an asynchronous one at different times.
    """
    wait = waits.of(rank)
    if not (wait and wait.used and wait.operation.series):
        return {}
    found, place = {}, wait.operation[1:3]
    late = waits.matcher.late.get(meeting(rank, wait.operation), ())
    for other in wait.used.members if wait.operation.series.role == COLLECTIVE else ():
        log, theirs = waits.matcher.logs.get(other), waits.of(other)
        ended = (e for e in (log.recent if log else ()) if e.outcome != Completion.PENDING)
        # One that a signal has stopped inside it waits for nobody now, but is on this side.
        waiting = [theirs.operation] if theirs else log.waits if log else ()
        for entry in (*ended, *waiting):
            if entry[1:3] == place and other not in late:
                found[other] = entry
    return found


def _has_overtaken(waits: Waits, rank: int, other: int) -> bool:
    """Whether a third rank got through the operation that `other` waits in before this one's."""
    own, side, theirs = _waited(waits, rank), _side(waits, rank), _side(waits, other)
    return rank in _absent(waits, other) and any(
        own.get(third, entry).number > entry.number or _side(waits, third) == side
        for third, entry in _waited(waits, other).items()
        if _side(waits, third) != theirs
    )


def _has_a_site_of_its_own(waits: Waits, rank: int) -> bool:
    """Whether the others in its collective all came from one other line. A root's often differs."""
    wait, entries = waits.of(rank), _waited(waits, rank)
    if not (wait and wait.used and (own := entries.pop(rank, None))):
        return False
    theirs = set(map(site_lines, entries.values()))
    is_root = own.root >= 0 and rank in wait.used.members[own.root : own.root + 1]
    return len(theirs) == 1 and site_lines(own) not in theirs and not is_root


def _company(waits: Waits, rank: int, held: Collection[int]) -> float:
    """The share of the members that have waited in its operation, or still may."""
    wait = waits.of(rank)
    assert wait
    assert wait.need
    if wait.need is waits.matcher.store:
        side = _side(waits, rank)
        alike = sum(_side(waits, other) == side for other in waits.blocked)
        # A key has no list of members, so it counts for a little less than a transfer at least.
        return max(alike / wait.need.size, 0.5) - 0.001
    return (max(len(_waited(waits, rank)), 1) + len(_at_work(waits, [rank], held))) / wait.need.size


def _side(waits: Waits, rank: int) -> Hashable:
    if not (wait := waits.of(rank)) or not (series := wait.operation.series):
        return None
    return wait.operation.keys if series.role == STORE else meeting(rank, wait.operation)


def _by_sides(waits: Waits, core: frozenset[int], finished: Collection[int]) -> Culprits:
    sides = group_ranks({r: r for r in core}, lambda r: _END if r in finished else _side(waits, r))
    provisional = bool(_at_work(waits, core, core.union(finished)))
    if smaller := minority(sides.values()) if len(sides) > 1 else ():
        return Culprits(smaller, core, provisional=provisional)
    return Culprits(tuple(sides.get(_END) or sorted(core)), core, True, provisional)


def _reversed(graph: _Graph) -> _Graph:
    turned: _Graph = {node: [] for node in graph}
    for node, targets in graph.items():
        for target in targets:
            turned[target].append(node)
    return turned


def _cyclic(graph: _Graph, without: Hashable = None) -> _Graph:
    """What is left when every node that nothing leads to has been taken away, again and again."""
    degree = Counter(t for node, targets in graph.items() if node != without for t in targets)
    gone = {without}
    work = [node for node in graph if not degree[node] and node != without]
    while work:
        gone.add(node := work.pop())
        for target in graph[node]:
            degree[target] -= 1
            if not degree[target] and target != without:
                work.append(target)
    return {
        node: [target for target in targets if target not in gone]
        for node, targets in graph.items()
        if node not in gone
    }


def _short_cycle(graph: _Graph) -> list[Hashable]:
    """The shortest through the best connected node of some cycle. Every node has a successor."""
    if not graph:
        return []
    node, walked = _END if _END in graph else next(iter(graph)), dict[Hashable, int]()
    while node not in walked:
        walked[node] = len(walked)
        node = graph[node][0]
    start = max(list(walked)[walked[node] :], key=lambda each: len(graph[each]))
    came_from: dict[Hashable, Hashable] = {}
    edge = deque([start])
    while start not in came_from:
        for target in graph[node := edge.popleft()]:
            if target not in came_from:
                came_from[target] = node
                edge.append(target)
    cycle = [came_from[start]]
    while cycle[-1] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle
