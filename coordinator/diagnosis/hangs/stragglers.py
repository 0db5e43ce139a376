"""Finds the ranks that are always last, from how long each rank has waited.

All members leave a collective together, so the one that waited least came last. Only durations are
compared, and never two hosts' clocks. A rank is late in a stretch of time if it waited less than
its peers in their collectives, *and* less in all. The second spares a rank that was held up
elsewhere: by a straggler in another group, or by the stage before it. A straggler is late in every
one of several stretches in a row, so that one checkpoint or one slow batch names nobody.
"""

from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import median_high, median_low
from typing import NamedTuple

from ..operations import MutualWaits, WaitTotals

#: The stretches in a window.
PARTS = 5
#: Each has at least this many collectives, so one long wait is in one stretch.
_LEAST_COLLECTIVES = 3
#: The least share of the time that a straggler costs.
_LEAST_SHARE = 0.1
#: Less than this is the order in which a call reaches the ranks, or a collective releases them.
_LEAST_PER_CALL, _LEAST_PER_COLLECTIVE = 0.002, 0.0001
#: A straggler that has itself been held up for this long is named no more.
_LEAST_HOLDUP = 0.9


class WaitSample(NamedTuple):
    totals: Mapping[int, WaitTotals]
    #: So far: the seconds in which the group had nothing to do, and the steps that it was sent.
    idle: float
    steps: int


class Straggler(NamedTuple):
    rank: int
    #: For how long a typical peer waited for it, in this many seconds of work.
    cost: float
    window: float
    #: How much of the cost is time in which it was ready to run and had no CPU.
    for_cpu: float = 0.0

    @property
    def share(self) -> float:
        return self.cost / self.window

    def describe(self) -> str:
        why = ", mostly because it waits for a CPU" if 2 * self.for_cpu > self.cost else ""
        return (
            f"rank {self.rank} is a straggler{why}: it costs the others {self.share:.0%} of their "
            f"time ({self.cost:.1f} s of the last {self.window:.1f} s)"
        )


class _Scale(NamedTuple):
    """Short windows answer soon, and ask for more. Long ones see slow steps and small delays."""

    part: float
    #: How much longer than a peer's the rank's own work must take.
    excess: float
    #: A busy host is unfair to one process for seconds at a time, so that counts only if it lasts.
    counts_cpu: bool


_SCALES = (
    _Scale(0.45, 0.35, counts_cpu=False),
    _Scale(2, 0.25, counts_cpu=False),
    *(_Scale(part, 0.15, counts_cpu=True) for part in (8, 32, 128)),
)


def _work_between(old: WaitSample, new: WaitSample) -> float:
    """On one host's clock, which unlike the coordinator's runs while the caller is stopped."""
    rank = next(iter(new.totals))
    return new.totals[rank].read_at - old.totals[rank].read_at - (new.idle - old.idle)


def _has_gone_on(old: WaitSample, new: WaitSample) -> bool:
    def issued(totals: WaitTotals) -> int:
        return sum(waits.issued for waits in totals.mutual.values())

    counts = (issued(now) - issued(old.totals[rank]) for rank, now in new.totals.items())
    return any(count >= _LEAST_COLLECTIVES for count in counts)


def _waits_by_team(
    old: WaitSample, new: WaitSample, stage_of: Callable[[int], int]
) -> Iterator[dict[int, MutualWaits]]:
    """For each communicator and stage whose members have all gone on in it.

    Members that send to each other may be the stages of a pipeline that the spec does not know of.
    """
    teams: dict[object, dict[int, MutualWaits]] = defaultdict(dict)
    for rank, totals in new.totals.items():
        earlier = old.totals[rank].mutual
        for key, (issued, here, elsewhere) in totals.mutual.items():
            was = earlier.get(key, MutualWaits())
            since = issued - was.issued, here - was.seconds, elsewhere - was.seconds_elsewhere
            teams[key, stage_of(rank)][rank] = MutualWaits(*since)
    partners = {rank: _partners(old.totals[rank], now) for rank, now in new.totals.items()}
    for team in teams.values():
        if all(waits.issued > 0 and not partners[r] & team.keys() for r, waits in team.items()):
            yield team


def _partners(old: WaitTotals, new: WaitTotals) -> set[int]:
    return {peer for peer, count in new.transfers.items() if count > old.transfers.get(peer, 0)}


def _waited_elsewhere(totals: WaitTotals) -> float:
    return sum(waits.seconds_elsewhere for waits in totals.mutual.values())


class _Spent(NamedTuple):
    """Where a rank's time went."""

    waiting: float
    for_cpu: float
    working: float


def _late(
    old: WaitSample, new: WaitSample, scale: _Scale, stage_of: Callable[[int], int]
) -> dict[int, Straggler]:
    window, spent = _work_between(old, new), {}
    for rank, now in new.totals.items():
        was = old.totals[rank]
        waiting, for_cpu = now.seconds - was.seconds, now.for_cpu - was.for_cpu
        working = window - waiting - (0 if scale.counts_cpu else for_cpu)
        spent[rank] = _Spent(waiting, for_cpu, working)
    behind: dict[int, float] = defaultdict(float)
    #: By rank: its lateness where that is greatest, and a typical peer there.
    peers: dict[int, tuple[float, _Spent]] = {}
    for team in _waits_by_team(old, new, stage_of):
        # Medians that lean toward the early, so that half a team can be late: one host of two.
        usual = median_high(waits.seconds for waits in team.values())
        waits, for_cpus, works = zip(*(spent[rank] for rank in team), strict=True)
        typical = _Spent(median_high(waits), median_low(for_cpus), median_low(works))
        for rank, (issued, here, elsewhere) in team.items():
            if (late := usual - here - elsewhere) > _LEAST_PER_COLLECTIVE * issued:
                behind[rank] += late
                peers[rank] = max(peers.get(rank, (0, typical)), (late, typical))
    least = max(_LEAST_SHARE * window, _LEAST_PER_CALL * (new.steps - old.steps))
    found = {}
    for rank, (_, peer) in peers.items():
        own = spent[rank]
        # Its steps may have been held up by a wait on another thread.
        excused = _waited_elsewhere(new.totals[rank]) - _waited_elsewhere(old.totals[rank])
        cost = min(behind[rank], peer.waiting - own.waiting - excused, window)
        excess = own.working - excused - max(peer.working, 0)
        if cost >= least and excess >= max(scale.excess * peer.working, least / 4):
            starved = min(own.for_cpu - peer.for_cpu, cost) if scale.counts_cpu else 0.0
            found[rank] = Straggler(rank, cost, window, starved)
    return found


def _held_up(old: WaitSample, new: WaitSample) -> list[int]:
    """The ranks that have stood in a wait all this time, while some other rank has not waited."""
    if (window := _work_between(old, new)) < _LEAST_HOLDUP or _has_gone_on(old, new):
        return []
    shares = {r: (now.seconds - old.totals[r].seconds) / window for r, now in new.totals.items()}
    return [r for r, share in shares.items() if share > 0.9] if min(shares.values()) < 0.1 else []


class _SlidingWindow:
    def __init__(self, scale: _Scale, start: WaitSample, stage_of: Callable[[int], int]) -> None:
        self._scale, self._start, self._stage_of = scale, start, stage_of
        #: By rank: the last parts, if it was late in all of them.
        self._streaks: dict[int, list[Straggler]] = {}
        self.found: dict[int, Straggler] = {}

    def observe(self, sample: WaitSample) -> None:
        start, earlier = self._start, self._streaks
        worked = _work_between(start, sample)
        if worked < self._scale.part:
            return
        if not _has_gone_on(start, sample):  # Work without collectives has no straggler.
            self.found = {r: each for r, each in self.found.items() if worked < each.window}
            return
        late = _late(start, sample, self._scale, self._stage_of)
        self._streaks = {rank: [*earlier.get(rank, ()), late[rank]][-PARTS:] for rank in late}
        # It takes two parts to clear a rank: the one in which a job pauses says little.
        self.found = {r: each for r, each in self.found.items() if r in late or r in earlier}
        for rank, parts in self._streaks.items():
            if len(parts) == PARTS:
                _, *columns = zip(*parts, strict=True)
                self.found[rank] = Straggler(rank, *map(sum, columns))
        self._start = sample


class StragglerDetector:
    def __init__(self, stage_of: Callable[[int], int]) -> None:
        """Ranks of different pipeline stages do different work, and are not compared."""
        self._stage_of = stage_of
        self._windows: list[_SlidingWindow] = []
        self._recent: deque[WaitSample] = deque(maxlen=3)

    def observe(self, sample: WaitSample) -> None:
        """Every sample has the same ranks."""
        if not self._windows:
            self._windows = [_SlidingWindow(scale, sample, self._stage_of) for scale in _SCALES]
        for window in self._windows:
            window.observe(sample)
        self._recent.append(sample)
        self.clear(_held_up(self._recent[0], sample))

    def clear(self, ranks: Iterable[int]) -> None:
        """They are named again at their next late stretch, which continues the earlier ones."""
        for rank in ranks:
            for window in self._windows:
                window.found.pop(rank, None)

    def stragglers(self) -> tuple[Straggler, ...]:
        """By rank, each over the shortest window that shows it."""
        found = ChainMap(*(window.found for window in self._windows))
        return tuple(sorted(found.values()))
