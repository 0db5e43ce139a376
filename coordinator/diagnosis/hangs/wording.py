"""Says in a few words what each rank is doing."""

from collections.abc import Collection, Mapping

from ...model.text import group_ranks, name_ranks, printable, shorten
from .. import stacks
from ..evidence import AllEvidence, Evidence
from .waits import Needs, name_collective, pending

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


def _waiting(seen: Evidence, op: str) -> str:
    entries, wait = pending(seen), seen.view and seen.view.wait
    if wait and op in stacks.TRANSFERS and len(wait.peers) == 1:
        return f"waits in {op} {'to' if op == 'send' else 'from'} rank {wait.peers[0]}"
    if entries and op in stacks.COLLECTIVES:
        return f"waits in {op} {name_collective(entries[-1], seen.view)}"
    if entries and op in stacks.ON_HANDLES:
        return f"waits for {entries[0].op} {name_collective(entries[0], seen.view)}"
    return f"waits in {op}"


def doing(seen: Evidence | None) -> str:
    """A predicate, such as `is in load (model.py:10)`."""
    if seen is None or stacks.is_gone(seen):
        return "has exited"
    if stacks.is_halted(seen):
        return f"is stopped by {'a signal (SIGSTOP)' if seen.state == 'T' else 'a debugger'}"
    if op := stacks.waits_in(seen):
        return printable(_waiting(seen, op))
    if op := stacks.waits_through(seen):
        return printable(f"{_waiting(seen, op)} on another thread")
    if seen.view is None:
        return f"is stuck in {stacks.place(seen.stack)}" if seen.stack else "does not answer"
    if seen.view.step is not None:
        return f"is in {stacks.place(seen.stack)}"
    other = next(iter(seen.view.threads.values()), None)
    return f"has background work in {stacks.place(other)}" if other else "has finished"


def describe(evidence: AllEvidence, ranks: Collection[int]) -> str:
    return clauses({rank: doing(evidence.get(rank)) for rank in ranks})


def contrast(evidence: AllEvidence, culprits: Collection[int], waiters: Collection[int]) -> str:
    sides = (describe(evidence, ranks) for ranks in (culprits, waiters) if ranks)
    return " while ".join(sides)


def describe_needs(evidence: AllEvidence, waits: Needs) -> list[str]:
    """For each collective that ranks wait in, who has not come."""
    known = {
        rank
        for rank, seen in evidence.items()
        if stacks.is_gone(seen) or (seen.view and seen.view.recorded)
    }
    missed = {
        (f"{entry.op} {name_collective(entry, evidence[rank].view)}", absent)
        for rank, alternatives in waits.items()
        for need in alternatives
        if (entry := need.collective) and (absent := need.absent & known)
    }
    lines = (conjugate(absent, f"has not entered {name}") for name, absent in missed)
    return sorted(map(printable, lines))[:4]


def describe_handling(evidence: AllEvidence, ranks: Collection[int]) -> list[str]:
    """An exception in flight is often why a rank took another path."""
    handled = {
        rank: printable(shorten(f"is handling {error.type}: {error.message}", 200))
        for rank in ranks
        if (seen := evidence.get(rank)) and seen.view and (error := seen.view.unwinding)
    }
    return [clauses(handled)] if handled else []
