"""The digests that the ranks of one series have reported, compared at equal counts."""

from collections.abc import Mapping
from typing import NamedTuple

from ...model.text import group_ranks
from ..digests import ARGUMENTS, CERTAIN, MASK, extended

#: Counts that only some ranks have reported are kept up to this number. More can be asked for.
_MOST_COUNTS = 64
#: By rank.
_Digests = Mapping[int, int]
#: The ranks that agree with each other, the fewest first.
Sides = list[list[int]]


class DifferingSpan(NamedTuple):
    """Operations whose arguments are not the same on all ranks, which may yet be harmless."""

    first: int
    last: int
    sides: Sides
    #: The sides of a difference that is proof by itself. There is only one if there is none.
    certain: Sides


def _sides(earlier: _Digests, later: _Digests, count: int, bits: int) -> Sides:
    """By the `count` operations between the two."""
    starts = {digest: extended(digest, count, 0) for digest in {0, *earlier.values()}}
    between = {rank: digest - starts[earlier.get(rank, 0)] for rank, digest in later.items()}
    return list(group_ranks(between, lambda digest: digest & bits).values())


class SeriesTrack:
    def __init__(self, size: int) -> None:
        self.size = size
        #: By rank, its highest count.
        self.latest: dict[int, int] = {}
        self._digests: dict[int, dict[int, int]] = {}
        #: The count up to which the digests have been compared, and what they were there.
        self.compared = 0
        self._base: _Digests = {}
        self.doubt: DifferingSpan | None = None
        #: The same two from before call sites began to differ, until those have been looked at.
        self._parted: tuple[int, _Digests] | None = None
        self.compares_sites = True

    @property
    def reached(self) -> int:
        """The count that all of its known ranks have reached."""
        return min(self.latest.values()) if len(self.latest) > 1 else 0

    @property
    def is_behind(self) -> bool:
        return not self.doubt and self.compared < self.reached

    def note(self, rank: int, count: int, digest: int) -> bool:
        """Returns whether that is news."""
        known = self.latest.get(rank, -1)
        if known < 0 and self.compared:  # Nothing of this rank's has been compared yet.
            self._digests[self.compared] = dict(self._base)
            self.compared, self._base, self._parted = 0, {}, None
        if count > known:
            self.latest[rank] = count
        if count <= self.compared or rank in self._digests.get(count, ()):
            return count > known
        self._digests.setdefault(count, {})[rank] = digest
        if len(self._digests) > _MOST_COUNTS:
            del self._digests[next(iter(self._digests))]
        return True

    def leave_out(self, rank: int) -> None:
        """Its log no longer vouches for the series, and must not hold the others' comparison up."""
        for known in (self.latest, *self._digests.values()):
            known.pop(rank, None)

    def advance(self) -> bool:
        """Compares up to the highest count that all have reported. Returns whether there was one.

        It does nothing while a doubt is open.
        """
        ranks = len(self.latest)
        common = [count for count, known in self._digests.items() if len(known) == ranks]
        if self.doubt or ranks < 2 or not common:
            return False
        last = max(common)
        digests, count = self._digests[last], last - self.compared
        if len(set(digests.values())) > 1 and _sides(self._base, digests, count, MASK)[1:]:
            self._parted = self._parted or (self.compared, self._base)
            if (sides := _sides(self._base, digests, count, ARGUMENTS))[1:]:
                certain = _sides({}, digests, 0, CERTAIN)
                self.doubt = DifferingSpan(self.compared + 1, last, sides, certain)
        self.compared, self._base = last, digests
        self._digests = {count: known for count, known in self._digests.items() if count > last}
        return True

    @property
    def has_parted(self) -> bool:
        return self._parted is not None and self.compares_sites and not self.doubt

    def take_parting(self) -> tuple[int, Sides]:
        """The first count at which call sites may differ, and the sides up to `compared`."""
        assert self._parted
        (count, digests), self._parted = self._parted, None
        return count + 1, _sides(digests, self._base, self.compared - count, MASK)
