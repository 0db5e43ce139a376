"""Shows where two sides first parted. The later line where they stick is usually innocent.

Call sites may differ in a healthy program, so they never prove a deadlock.
"""

from collections import Counter
from collections.abc import Collection

from ...model.text import name_ranks, printable, shorten
from ..evidence import AllEvidence
from ..operations import COLLECTIVE, Operation, OperationLog, Stack
from ..stacks import describe_frame, is_torch
from .mismatch import differ
from .needs import Logs
from .wording import name_place, tensors

_FRAMES = 3
#: The fields that are equal on ranks which do the same from the same place.
_WHAT = slice(Operation._fields.index("op"), Operation._fields.index("site") + 1)
#: By communicator and sequence number.
_Collectives = dict[tuple[str, int], Operation]


def _collectives(log: OperationLog) -> _Collectives:
    return {
        (entry.series.group, entry.sequence): entry
        for entry in log.recent
        if entry.series and entry.series.role == COLLECTIVE and entry.sequence > 0
    }


def site_lines(entry: Operation) -> tuple[tuple[int, str], ...]:
    """Without files and sources, which another host may keep elsewhere or fail to read."""
    return tuple(frame[1:3] for frame in entry.site)


def _first_difference(ours: _Collectives, theirs: _Collectives) -> tuple[str, int] | None:
    """Another operation; or a site that the other side passes at another turn, which is a shift.

    A site that only one side ever passes may be its own branch of the same step.
    """
    for key, own in ours.items():
        if (other := theirs.get(key)) is None or own[_WHAT] == other[_WHAT]:
            continue
        apart = site_lines(own) != site_lines(other)
        moved = apart and (_passes(theirs, own) or _passes(ours, other))
        if moved or differ(own, other):
            return key
    return None


def _passes(side: _Collectives, entry: Operation) -> bool:
    lines = site_lines(entry)
    return any(each.series == entry.series and site_lines(each) == lines for each in side.values())


def has_shifted(logs: Logs, rank: int) -> bool:
    """Whether it has parted from most of the others, and from at least two."""
    ours = _collectives(logs[rank])
    others = (_collectives(log) for other, log in logs.items() if other != rank)
    parted = [bool(_first_difference(ours, each)) for each in others if ours.keys() & each.keys()]
    return sum(parted) >= 2 and 2 * sum(parted) > len(parted)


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
        sides.setdefault((entry.op, entry.nbytes, site_lines(entry)), []).append(rank)
    place = name_place(ours[key], logs[one].communicators[key[0]])
    lines = [printable(f"the ranks first parted at collective {place}:")]
    for ranks in sorted(sides.values(), key=lambda side: (one not in side, -len(side)))[:2]:
        entry = everyone[ranks[0]][key]
        lines.append(
            printable(f"  {name_ranks(ranks)} called {entry.op} {tensors(entry)}".rstrip())
        )
        lines += [f"    {line}" for line in describe_site(entry.site)]
    return lines
