"""Finds two ranks that were in step and have slipped, from their call sites alone.

Sites may differ on purpose, as a root's does, and that may change at any time. So a slip needs two
steps of the program that each rank has long met in one way only. The ranks must then meet
crosswise, and pass one of those steps at different turns.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

#: A pair of sites is usual once the ranks have come to it from elsewhere so many times.
_VISITS = 4
#: A count, and the two ranks' sites there.
Pair = tuple[int, Hashable, Hashable]


class _Partners:
    """For one rank: the other's site that each of its own has always met, until that was usual."""

    def __init__(self) -> None:
        self.usual: dict[Hashable, Hashable] = {}
        self._first: dict[Hashable, Hashable] = {}
        self._visits: Counter[Hashable] = Counter()
        self._free: set[Hashable] = set()

    def visit(self, own: Hashable, other: Hashable) -> None:
        if self._first.setdefault(own, other) != other:
            self._free.add(own)
        elif own not in self._free:
            self._visits[own] += 1
            if self._visits[own] >= _VISITS:
                self.usual[own] = other


def find_slip(pairs: Iterable[Pair]) -> int | None:
    """The count at which the two ranks left their usual way, if they have slipped from there."""
    one, two = _Partners(), _Partners()
    previous, began = None, None
    #: Since `began`, the usual steps that each has passed out of turn, by the first rank's site.
    passed_by_one, passed_by_two = set[Hashable](), set[Hashable]()
    for count, x, y in pairs:
        if (x, y) == previous:
            continue
        previous = x, y
        x_is_known, y_is_known = x in one.usual, y in two.usual
        x_has_left, y_has_left = one.usual.get(x, y) != y, two.usual.get(y, x) != x
        if x_has_left and y_has_left:
            began = began or count
            passed_by_one.add(x)
            passed_by_two.add(two.usual[y])
            if not passed_by_one.isdisjoint(passed_by_two):
                return began
        elif (x_has_left and not y_is_known) or (y_has_left and not x_is_known):
            began = began or count
        elif began:
            began, passed_by_one, passed_by_two = None, set(), set()
        one.visit(x, y)
        two.visit(y, x)
    return None
