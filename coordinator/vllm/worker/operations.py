"""Reads from a rank's log how many of the model's operations it has begun. It needs no vLLM."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...diagnosis.operations import ANY, COLLECTIVE, ENGINE, SEND
from ...model.text import name_ranks
from ...oplog.counters import SeriesCounter
from ...rank.context import RankContext
from ..calls.tallies import Count, Track


class OperationCounter:
    """Counts vLLM's own collectives, and all that passes through the given groups of torch's.

    Any other group may be a background thread's, whose operations don't end with a call. The log
    counts what a CUDA graph holds each time that it is replayed.
    """

    def __init__(self, ctx: RankContext, groups: Iterable[Any], stage_size: int) -> None:
        self._rank, self._log = ctx.rank, ctx._probe.log
        self._names = {group.group_name for group in groups}
        first = ctx.rank - ctx.rank % stage_size
        self._stage = set(range(first, first + stage_size))
        self._tracks: dict[SeriesCounter, Track | None] = {}
        self._at_start = self._before = self._totals() or Counter()

    def take(self, *, across_stages: bool) -> dict[Track, Count] | None:
        """At the end of a call. Outside a step, one call may send what a later one receives."""
        if (totals := self._totals()) is None:
            return None
        before, self._before = self._before, totals
        return {
            track: (total - self._at_start[track], total - before[track])
            for track, total in totals.items()
            if total != self._at_start[track] and (across_stages or self._stage >= set(track[2]))
        }

    def _totals(self) -> Counter[Track] | None:
        if not (self._log.is_recording and self._log.complete):
            return None
        totals: Counter[Track] = Counter()
        for counter in list(self._log.counters.by_series.values()):
            if not counter.issued:
                continue
            if counter not in self._tracks:
                self._tracks[counter] = self._track(counter)
            if track := self._tracks[counter]:
                if counter.issued < 0 or ANY in track[2]:  # Lost, or from any sender.
                    return None
                totals[track] += counter.issued
        return totals

    def _track(self, counter: SeriesCounter) -> Track | None:
        series, used = counter.series, counter.communicator
        if series is None or used is None:
            return None
        if used.backend != ENGINE and used.name.rpartition("/")[2] not in self._names:
            return None
        if series.role == COLLECTIVE:
            return used.key, f"operations among {name_ranks(used.members)}", tuple(used.members)
        ends = (self._rank, series.peer) if series.role == SEND else (series.peer, self._rank)
        return used.key, "transfers from rank {} to rank {}".format(*ends), ends
