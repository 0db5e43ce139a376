"""Reads the operations behind digests that differ, page by page, from one rank of each side."""

import abc
from collections.abc import Collection, Iterator, Mapping

from ..digests import History, Span
from ..hangs.mismatch import Meeting, difference_in
from ..hangs.sites import site_lines
from ..operations import CUSTOM
from .findings import Disagreement, Oddity, describe_short_message, describe_slip, is_short
from .slips import find_slip
from .tracks import DifferingSpan, Sides

#: The operations that one question takes of a rank, and the earlier ones that show the usual sites.
_PAGE, _LEAD_IN = 8192, 2048
#: Call sites are read for so many pages. Arguments are, for as many as a log has.
_SITE_PAGES, ARGUMENT_PAGES = 4, 16
_MOST_SIDES = 6
#: By rank.
Histories = Mapping[int, History]


def _meeting(histories: Histories, count: int) -> Meeting | None:
    entries = {rank: entry for rank, each in histories.items() if (entry := each.at(count))}
    return Meeting(next(iter(histories.values())).used, entries) if entries else None


class Reading(abc.ABC):
    def __init__(self, first: int, last: int, sides: Sides) -> None:
        self._first, self._last, self._sides = first, last, sides
        #: The side of each rank that was last asked, the largest first.
        self._asked: dict[int, list[int]] = {}
        #: What it has found that is no proof.
        self.oddity: Oddity | None = None

    @property
    def is_done(self) -> bool:
        return self._first > self._last

    def question(self, present: Collection[int]) -> Span:
        """For the next page, from ranks that are `present` if possible."""
        sides = (self._sides[-1], *self._sides[:-1][: _MOST_SIDES - 1])
        self._asked = {next((r for r in side if r in present), side[0]): side for side in sides}
        return Span(self._first, min(self._last, self._first + _PAGE - 1), tuple(self._asked))

    @abc.abstractmethod
    def read(self, histories: Histories) -> None:
        """Takes the answers to its last question."""


class ArgumentReading(Reading):
    """Looks for the first operation whose arguments must agree and do not."""

    def __init__(self, doubt: DifferingSpan) -> None:
        first = max(doubt.first, doubt.last - ARGUMENT_PAGES * _PAGE + 1)
        super().__init__(first, doubt.last, doubt.sides)
        self._doubt, self._label = doubt, ""
        #: An operation that differs among those who were asked. Every member is asked for it next.
        self._suspect: Meeting | None = None
        self._proven: Meeting | None = None

    @property
    def is_done(self) -> bool:
        return self._proven is not None or super().is_done

    @property
    def disagreement(self) -> Disagreement | None:
        """Once it is done."""
        if self._proven or self._doubt.certain[1:]:
            return Disagreement(self._proven, self._doubt, self._label)
        return None

    def question(self, present: Collection[int]) -> Span:
        if self._suspect:
            return Span(self._suspect.sequence, self._suspect.sequence)
        return super().question(present)

    def read(self, histories: Histories) -> None:
        self._label = next((each.used.label for each in histories.values()), self._label)
        if suspect := self._suspect:
            whole = _meeting(histories, suspect.sequence) or suspect
            self._proven = suspect._replace(entries=whole.entries | suspect.entries)
            return
        for met in self._differing(histories):
            if not is_short(met):
                self._suspect = met
                return
            self.oddity = self.oddity or describe_short_message(met)
        self._first += _PAGE

    def _differing(self, histories: Histories) -> Iterator[Meeting]:
        # Our own all-reduce compares by itself, and raises on every member in place of a sum.
        if any(each.used.backend == CUSTOM for each in histories.values()):
            return
        seen: set[tuple[int, ...]] = set()
        columns = zip(*(each.indices for each in histories.values()), strict=False)
        for count, indices in enumerate(columns, self._first):
            if indices not in seen:
                seen.add(indices)
                if (met := _meeting(histories, count)) and difference_in(met):
                    yield met


class SiteReading(Reading):
    """Looks for a slip between the largest side and each of the others."""

    def __init__(self, first: int, last: int, sides: Sides) -> None:
        super().__init__(first, min(last, first + _SITE_PAGES * _PAGE - 1), sides)

    @property
    def is_done(self) -> bool:
        return self.oddity is not None or super().is_done

    def question(self, present: Collection[int]) -> Span:
        return super().question(present)._replace(first=max(self._first - _LEAD_IN, 1))

    def read(self, histories: Histories) -> None:
        self._first += _PAGE
        ranks = [rank for rank in self._asked if rank in histories]
        sites = {rank: _sites(histories[rank]) for rank in ranks}
        for odd in ranks[1:]:
            both = {rank: histories[rank] for rank in (odd, ranks[0])}
            pairs = enumerate(zip(sites[odd], sites[ranks[0]], strict=False), both[odd].first)
            count = find_slip((count, x, y) for count, (x, y) in pairs if min(x, y) >= 0)
            if count and (met := _meeting(both, count)):
                self.oddity = describe_slip(met, {rank: self._asked[rank] for rank in both})
                return


def _sites(history: History) -> list[int]:
    """A number for the site of each of its operations, or -1 where it has none."""
    lines = [site_lines(each) for each in history.operations]
    numbers = {each: number for number, each in enumerate(lines)}
    known = [*(numbers[each] for each in lines), -1]
    return [known[index] for index in history.indices]
