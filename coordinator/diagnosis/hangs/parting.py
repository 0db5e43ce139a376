"""Shows where two sides first parted. The later line where they stick is usually innocent.

Call sites may differ in a healthy program, so they never prove a deadlock.
"""

from collections import Counter
from collections.abc import Collection

from ...model.text import group_ranks, printable
from ..evidence import AllEvidence
from ..operations import COLLECTIVE, Operation, OperationLog
from .mismatch import Meeting, differ
from .needs import Logs
from .sites import describe_entries, site_lines
from .wording import name_place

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


def describe_parting(
    evidence: AllEvidence, culprits: Collection[int], before: Meeting | None = None
) -> list[str]:
    """Compares a culprit, or in a tie any rank, with the others.

    With `before`, it says nothing unless they parted earlier in that same group.
    """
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
    if before and (key[0] != before.used.key or key[1] >= before.sequence):
        return []
    entries = {rank: everyone[rank][key] for rank in logs if key in everyone[rank]}
    return describe_meeting(Meeting(logs[one].communicators[key[0]], entries), [one])


def describe_meeting(met: Meeting, culprits: Collection[int]) -> list[str]:
    """A culprit's side of the collective at which the ranks parted, and the largest other side."""
    one = next(iter(culprits), min(met.entries))
    sides = group_ranks(
        met.entries, lambda e: (e.op, e.nbytes, e.dtypes, e.reduction, site_lines(e))
    )
    shown = sorted(sides.values(), key=lambda side: (one not in side, -len(side), side))[:2]
    lines = describe_entries((side, met.entries[side[0]]) for side in shown)
    place = name_place(met.entries[shown[0][0]], met.used)
    heading = printable(f"the ranks first parted at collective {place}:")
    return [heading, *(f"  {line}" for line in lines)]
