"""Says in a few words what each rank is doing."""

import itertools
from collections.abc import Collection, Mapping

from ...model.text import group_ranks, name_ranks, printable, shorten
from .. import stacks
from ..evidence import AllEvidence, Evidence
from ..operations import ANY, COLLECTIVE, CREATION, RECV, Communicator, Operation, other_end
from .needs import count_in
from .waits import Wait, Waits

_MOST_CLAUSES = 3


def conjugate(ranks: Collection[int], predicate: str) -> str:
    """`predicate` is written for one rank."""
    verb, _, rest = predicate.partition(" ")
    if len(ranks) != 1:
        verb = {"is": "are", "has": "have", "does": "do"}.get(verb, verb.removesuffix("s"))
    return f"{name_ranks(ranks)} {verb} {rest}".rstrip()


def clauses(predicates: Mapping[int, str]) -> str:
    """One clause for each subset, smallest first, and one for whatever does not fit."""
    subsets = list(group_ranks(predicates, str).items())
    if len(subsets) > _MOST_CLAUSES:
        *small, largest = subsets
        rest = [rank for _, ranks in small[_MOST_CLAUSES - 2 :] for rank in ranks]
        subsets = [*small[: _MOST_CLAUSES - 2], largest, ("is elsewhere", rest)]
    return ", ".join(conjugate(ranks, predicate) for predicate, ranks in subsets)


def tensors(entry: Operation) -> str:
    """`Float[4, 8]`."""
    shown = [f"{d}{list(size)}" for size, d in zip(entry.sizes, entry.dtypes, strict=False)]
    return " ".join(shown[:3]) + (" ..." if len(shown) > 3 else "")


def name_place(entry: Operation, used: Communicator) -> str:
    """`#3 of group 'tp'`."""
    return f"{f'#{entry.sequence} ' if entry.sequence > 0 else ''}of group {used.label!r}"


def name_operation(entry: Operation, used: Communicator | None) -> str:
    """`all_reduce #3 of group 'tp'`, or `recv #2 from rank 0`."""
    if not (used and entry.series):
        return f"{entry.op} for {', '.join(map(repr, entry.keys))}" if entry.keys else entry.op
    if used.backend == CREATION:
        return f"{entry.op} for {used.label!r}"
    if entry.series.role == COLLECTIVE:
        return f"{entry.op} {name_place(entry, used)}"
    peer = "any rank" if entry.series.peer == ANY else f"rank {entry.series.peer}"
    return f"{entry.op} #{entry.sequence} {'from' if entry.series.role == RECV else 'to'} {peer}"


def _waiting(waits: Waits, rank: int, wait: Wait, where: str) -> str:
    entry, need, used = wait
    series = entry.series
    if not (series and used and need and series.peer in need.absent):
        return f"waits in {name_operation(entry, used)}{where}"
    theirs, log = other_end(rank, series), waits.matcher.logs[series.peer]
    if log.is_pooled(theirs) or waits.matcher.logs[rank].is_pooled(series):
        what = "for a message from" if series.role == RECV else "to send a message to"
        return f"waits{where} {what} rank {series.peer}, with tag {series.tag}"
    count = f"{count_in(log, theirs, used)}"
    if others := sum(
        n for each, n in log.counts.items() if each[:3] == theirs[:3] and each != theirs
    ):
        count += f" with that tag and {others} with others"
    message = f"message {entry.sequence}" + (
        f" with tag {series.tag}" if series.tag or others else ""
    )
    if series.role == RECV:
        return f"waits{where} for {message} from rank {series.peer}, which has sent {count}"
    return f"waits{where} to send {message} to rank {series.peer}, which has asked for {count}"


def _working(seen: Evidence) -> str:
    if (view := seen.view) is None:
        return f"is stuck in {stacks.place(seen.stack)}" if seen.stack else "does not answer"
    name, other = next(iter(view.threads.items()), ("", ()))
    if view.exiting and not stacks.visible(view.stack) and other:
        return f"is exiting, but its thread {name!r} is in {stacks.place(other)}"
    if view.exiting:
        return f"is exiting, in {stacks.place(seen.stack)}"
    if view.deferred:
        thread = f" (its thread {name!r} is in {stacks.place(other)})" if other else ""
        return f"has not completed the future that it returned{thread}"
    if not view.is_idle:
        return f"is in {stacks.place(seen.stack)}"
    busy = (
        other and (view.background or (seen.log and seen.log.other_waits)) and not view.weak_doubt
    )
    return f"has background work in {stacks.place(other)}" if busy else "has finished"


def doing(waits: Waits, rank: int) -> str:
    """A predicate, such as `is in load (model.py:10)`."""
    seen, wait = waits.evidence.get(rank), waits.of(rank)
    if wait:
        where = " on the device" if rank in waits.bound else ""
        where = where or ("" if rank in waits.blocked else " on another thread")
        return printable(_waiting(waits, rank, wait, where))
    if seen is None or seen.is_gone:
        return "has exited"
    if seen.is_halted:
        return f"is stopped by {'a signal (SIGSTOP)' if seen.state == 'T' else 'a debugger'}"
    return f"waits in {op}" if (op := waits.name(rank)) else printable(_working(seen))


def describe(waits: Waits, ranks: Collection[int]) -> str:
    return clauses({rank: doing(waits, rank) for rank in ranks})


def contrast(waits: Waits, culprits: Collection[int], waiters: Collection[int]) -> str:
    sides = (describe(waits, ranks) for ranks in (culprits, waiters) if ranks)
    return " while ".join(sides)


def describe_needs(waits: Waits, ranks: Collection[int]) -> list[str]:
    """For each collective that `ranks` wait in, who has not come."""
    distinct = {wait.need: wait for wait in map(waits.of, sorted(ranks)) if wait and wait.used}
    lines = {
        conjugate(absent, f"has not {verb} {name_operation(entry, used)}")
        for entry, need, used in distinct.values()
        if need and entry.series and entry.series.role == COLLECTIVE
        for verb, absent in (("entered", need.absent), ("reached", need.late))
        if absent
    }
    return sorted(map(printable, lines))[:4]


def describe_children(evidence: AllEvidence, ranks: Collection[int]) -> list[str]:
    """A rank that waits for a loader's worker is stuck where that is."""
    found = (
        f"rank {rank}'s child {child.pid} is in {stacks.place(child.stack)}"
        for rank in sorted(ranks)
        for child in stacks.busiest_first(evidence[rank].children)[:1]
        if child.stack
    )
    return list(itertools.islice(found, 2))


def describe_handling(evidence: AllEvidence, ranks: Collection[int]) -> list[str]:
    """An exception in flight is often why a rank took another path."""
    handled = {
        rank: printable(shorten(f"is handling {error.type}: {error.message}", 200))
        for rank in ranks
        if (seen := evidence.get(rank)) and seen.view and (error := seen.view.unwinding)
    }
    return [clauses(handled)] if handled else []


def describe_harmless_threads(evidence: AllEvidence, ranks: Collection[int]) -> list[str]:
    """A proof that has had to rule out threads of the application says so, for one of them."""
    for rank in sorted(ranks):
        view, log = evidence[rank].view, evidence[rank].log
        if view and log and view.threads and not (view.background or log.other_waits):
            thread = f"rank {rank}'s thread {shorten(next(iter(view.threads)), 60)!r}"
            return [
                printable(f"{thread} can't end the wait: no code that it can reach communicates")
            ]
    return []
