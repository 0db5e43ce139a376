"""A log's history: a short record of each accepted operation, which long outlives its ring entry.

A record that is whole stays true until it is overwritten, so a reader only has to find it.
"""

import itertools
import mmap
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..diagnosis.digests import Span
from . import layout
from .layout import DETAILS, DETAILS_AT, HISTORY, HISTORY_AT, MARK, NUMBERED_DETAIL, RECORD

_NAME = struct.Struct("=qq")
#: The records that one read takes.
_CHUNK = 4096
#: A rank at full speed may be writing its mark during a read, but hardly during this many.
_ATTEMPTS = 4


class DetailTable(dict[bytes, tuple[int, int]]):
    """Gives the number of a detail and its weight, and stores the detail when it is new."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._numbers = memory, itertools.count()

    def __missing__(self, detail: bytes) -> tuple[int, int]:
        number = 1 + next(self._numbers) % (1 << 31)
        if number % (DETAILS // 2) == 0:  # So that none is in use when its place is taken.
            self.clear()
        at = DETAILS_AT + number % DETAILS * NUMBERED_DETAIL.size
        NUMBERED_DETAIL.pack_into(self._memory, at, number, detail, number)
        self[detail] = known = number, layout.weight_of(detail)
        return known


class Record(NamedTuple):
    sequence: int
    digest: int
    site: int
    detail: int


class HistoryReader:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def latest_marks(self, last_slot: int) -> list[tuple[int, int] | None]:
        """By slot, a count and its digest. None for a counter that can't be compared."""
        marks: list[tuple[int, int] | None] = [None] * (last_slot + 1)
        for _ in range(_ATTEMPTS):
            data, is_whole = os.pread(self._fd, len(marks) * MARK.size, layout.MARKS_AT), True
            for slot, (count, digest, check) in enumerate(MARK.iter_unpack(data)):
                if count >= 0 and count ^ digest == check:
                    marks[slot] = max(marks[slot] or (0, 0), (count, digest))
                elif count >= 0 and slot:
                    is_whole = False
            if is_whole:
                break
        return marks

    def records(self, counter: int, first: int, last: int, latest: int) -> list[Record]:
        """Those of the counter with this id, in order. `latest` is a count that it has reached."""
        (issued,) = struct.unpack(
            "=q", os.pread(self._fd, layout.WORD, layout.ISSUED * layout.WORD)
        )
        last, newest, oldest = min(last, latest), issued, max(issued - HISTORY, 0)
        found: dict[int, Record] = {}
        while newest > oldest and first <= last:
            start = max(newest - _CHUNK, oldest, newest - newest % HISTORY - 1)
            at, size = (
                HISTORY_AT + (start + 1) % HISTORY * RECORD.size,
                (newest - start) * RECORD.size,
            )
            data, newest = os.pread(self._fd, size, at), start
            if first == last and _NAME.pack(counter, last) not in data:
                continue
            again = os.pread(self._fd, size, at)
            pairs = zip(RECORD.iter_unpack(data), RECORD.iter_unpack(again), strict=True)
            own = [one for one, two in pairs if one[0] == counter and one[4] and one == two]
            found |= {each[1]: Record._make(each[1:]) for each in own if first <= each[1] <= last}
            if first in found or (own and max(own)[1] < first):
                break
        return sorted(found.values())

    def describe(
        self, records: Sequence[Record], span: Span
    ) -> tuple[list[int], list[tuple[int, Any]]]:
        """`History.indices`, and for each operation its site's place and its detail's fields."""
        details = {number: self._detail(number) for number in {each.detail for each in records}}
        indices = [-1] * (records[-1].sequence - span.first + 1 if records else 0)
        kinds: dict[tuple[int, int], int] = {}
        for count, _, site, detail in records:
            if details[detail]:
                indices[count - span.first] = kinds.setdefault((site, detail), len(kinds))
        return indices, [(site, details[detail]) for site, detail in kinds]

    def _detail(self, number: int) -> Any:
        """None if another has taken its place."""
        at = DETAILS_AT + number % DETAILS * NUMBERED_DETAIL.size
        once, twice = (os.pread(self._fd, NUMBERED_DETAIL.size, at) for _ in range(2))
        before, detail, after = NUMBERED_DETAIL.unpack(once)
        return layout.decode_detail(detail) if before == after == number and once == twice else None
