"""What each rank did in a call, and whether that shows the ranks to be in step. It needs no vLLM.

Collectives pair up by their order alone. After a rank has left one out, all later ones still
complete, with the wrong partners, for as long as further steps are queued.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...diagnosis.evidence import Verdict
from ...model.errors import FailureKind
from ...model.text import group_ranks, minority, name_ranks

#: Operations that are numbered together: their key, what to call them, and the ranks that enter
#: each. It and `Count` are plain tuples, since every rank pickles some for every step.
Track = tuple[str, str, tuple[int, ...]]
#: The operations since the engine began to serve, and those of the latest call.
Count = tuple[int, int]

_NONE: Count = 0, 0
_WITHHELD = "The output of that call was withheld, and so was every later one."


class Tally(NamedTuple):
    """One rank's part in one call."""

    #: How often the step reached vLLM's model runner. It is 0 for a call that is no step.
    passes: int
    #: None where the rank keeps no log, or an incomplete one.
    operations: Mapping[Track, Count] | None


#: A rank's output, and its tally. It has none until the engine serves, or if it is the only rank.
TalliedOutput = tuple[Any, Tally | None]


class TallyComparison:
    """Compares the ranks' tallies, call by call."""

    def __init__(self) -> None:
        #: By kind of call and track: the counts on which the ranks have agreed in such a call.
        self._usual: dict[tuple[Hashable, Track], set[int]] = defaultdict(set)

    def verdict(self, name: str, kind: Hashable, tallies: Sequence[Tally]) -> Verdict | None:
        """None if the ranks were in step. Calls of one `kind` tend to communicate alike.

        A `kind` of None is for calls that have nothing in common.
        """
        if len({tally.passes for tally in tallies}) > 1:
            return _on_passes(name, {rank: tally.passes for rank, tally in enumerate(tallies)})
        found = []
        for track, counts in _by_track(tallies).items():
            usual = self._usual[kind, track]
            if len({total for total, _ in counts.values()}) > 1:
                found.append(_on_operations(name, track, counts, usual))
            elif kind is not None:
                usual.update(latest for _, latest in counts.values())
        return max(found, key=lambda verdict: bool(verdict.ranks), default=None)


def _by_track(tallies: Sequence[Tally]) -> dict[Track, dict[int, Count]]:
    """The counts of each track's members. One that keeps a log and lacks the track has none."""
    logs = {rank: t.operations for rank, t in enumerate(tallies) if t.operations is not None}
    tracks = dict.fromkeys(track for operations in logs.values() for track in operations)
    return {
        track: {rank: logs[rank].get(track, _NONE) for rank in track[2] if rank in logs}
        for track in tracks
    }


def _on_passes(name: str, passes: Mapping[int, int]) -> Verdict:
    sides = group_ranks(passes, int)
    odd = tuple(rank for rank, count in passes.items() if count != 1)
    culprits = odd if 1 in sides else minority(sides.values())
    return _verdict(name, culprits, "passes through the model runner", sides)


def _on_operations(
    name: str, track: Track, counts: Mapping[int, Count], usual: set[int]
) -> Verdict:
    """Where no side is the smaller, the culprit is one that departs from all earlier calls."""
    sides = group_ranks(counts, lambda count: count[0])
    odd = tuple(rank for rank, (_, latest) in counts.items() if latest not in usual)
    culprits = minority(sides.values()) or (odd if len(odd) < len(counts) else ())
    return _verdict(name, culprits, f"{track[1]} so far", sides)


def _verdict(
    name: str, culprits: tuple[int, ...], counted: str, sides: Mapping[int, list[int]]
) -> Verdict:
    counts = ", ".join(f"{count} on {name_ranks(ranks)}" for count, ranks in sides.items())
    summary = f"{name_ranks(culprits) if culprits else 'the ranks'} fell out of step in {name!r}"
    summary += "" if culprits else ", and nothing shows which is at fault"
    return Verdict(FailureKind.MISMATCH, culprits, summary, (f"{counted}: {counts}", _WITHHELD))
