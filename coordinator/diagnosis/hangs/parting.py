"""Shows where two sides first parted. The later line where they stick is usually innocent.

Call sites may differ in a healthy program, so this only ever explains a verdict.
"""

from collections import Counter
from collections.abc import Collection

from ...model.text import name_ranks, printable, shorten
from ..evidence import AllEvidence
from ..operations import COLLECTIVE, Operation, OperationLog, Stack
from ..stacks import describe_frame, is_torch
from .mismatch import differ
from .wording import name_place, tensors

_FRAMES = 3
#: By communicator and sequence number.
_Collectives = dict[tuple[str, int], Operation]


def _collectives(log: OperationLog) -> _Collectives:
    return {
        (entry.series.group, entry.sequence): entry
        for entry in log.recent
        if entry.series and entry.series.role == COLLECTIVE and entry.sequence > 0
    }


def _lines(site: Stack) -> tuple[object, ...]:
    return tuple(frame[:2] for frame in site)


def _first_difference(ours: _Collectives, theirs: _Collectives) -> tuple[str, int] | None:
    """Another operation; or a site that the other side passes at another turn, which is a shift.

    A site that only one side ever passes may be its own branch of the same step.
    """
    passed = [{(key[0], _lines(e.site)) for key, e in each.items()} for each in (ours, theirs)]
    for key, own in ours.items():
        if other := theirs.get(key):
            sites = (key[0], _lines(own.site)), (key[0], _lines(other.site))
            shifted = sites[0] != sites[1] and (sites[0] in passed[1] or sites[1] in passed[0])
            if shifted or differ(own, other):
                return key
    return None


def describe_site(site: Stack) -> list[str]:
    """Outermost first, as in a traceback."""
    own = [frame for frame in site if not is_torch(frame)] or site
    return [printable(shorten(describe_frame(frame), 156)) for frame in own[-_FRAMES:]]


def describe_parting(evidence: AllEvidence, culprits: Collection[int]) -> list[str]:
    """Compares a culprit, or in a tie any rank, with the others."""
    logs = {rank: seen.log for rank, seen in evidence.items() if seen.log}
    if (one := next((rank for rank in (*culprits, *logs) if rank in logs), None)) is None:
        return []
    everyone = {rank: _collectives(log) for rank, log in logs.items()}
    ours, blamed = everyone[one], set(culprits)
    others = [rank for rank in logs if rank not in blamed] or list(logs)
    firsts = Counter(filter(None, (_first_difference(ours, everyone[rank]) for rank in others)))
    if not firsts:
        return []
    key = min(firsts, key=lambda key: (-firsts[key], ours[key].number))
    sides: dict[object, list[int]] = {}
    for rank in sorted(rank for rank in logs if key in everyone[rank]):
        entry = everyone[rank][key]
        sides.setdefault((entry.op, entry.nbytes, _lines(entry.site)), []).append(rank)
    place = name_place(ours[key], logs[one].communicators[key[0]])
    lines = [printable(f"the ranks first parted at collective {place}:")]
    for ranks in sorted(sides.values(), key=lambda side: (one not in side, -len(side)))[:2]:
        entry = everyone[ranks[0]][key]
        lines.append(
            printable(f"  {name_ranks(ranks)} called {entry.op} {tensors(entry)}".rstrip())
        )
        lines += [f"    {line}" for line in describe_site(entry.site)]
    return lines
