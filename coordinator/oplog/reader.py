"""Reads a log from outside: its rank may be running, holding the GIL, stopped or dead."""

import marshal
import os
import time
from collections import Counter
from typing import Any, NamedTuple, Self

from ..diagnosis.digests import Digests, History, Mark, Wanted, is_compared, mark_of
from ..diagnosis.operations import (
    COLLECTIVE,
    RECV,
    SEND,
    Communicator,
    Completion,
    Frame,
    MutualWaits,
    Operation,
    OperationLog,
    Series,
    Stack,
    TagPool,
    WaitTotals,
)
from . import layout
from .history import HistoryReader
from .layout import BODY, COUNTER_WORDS, ENDING, ENDING_AT, ENTRY, RING, RING_AT, WORD

#: The most entries that a read gives. The rest of the ring is room for the writer to go on in.
LONGEST_TAIL = RING // 4
#: The fields of an `Operation` after its site, which the history does not keep.
_UNTIMED = Operation(0, None, 0, "")[Operation._fields.index("site") + 1 :]
#: A wait of this age may be one that never ends.
_A_WHILE = 0.2
_IDS = 1 << layout.TAG_SHIFT


class _Described(NamedTuple):
    """What never changes about a counter."""

    slot: int
    series: Series
    communicator: Communicator | None
    is_pool: bool


def _describe(slot: int, text: bytes) -> _Described:
    series, fields, is_pool = marshal.loads(text)
    used = None
    if fields:
        key, label, members, *rest = fields
        members = range(*members) if isinstance(members, list) else members
        used = Communicator(key, label, members, *rest)
    return _Described(slot, Series(*series), used, is_pool)


class LogReader:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        #: The operations that had been issued at the last read.
        self.issued = 0
        #: By id: the counters that the log had at the last read.
        self._counters: dict[int, _Described] = {}
        self._destroyed: set[str] = set()
        self._sites: dict[int, Stack] = {0: ()}

    @classmethod
    def attach(cls, pid: int, fd: int) -> Self:
        """Raises `OSError` if that process has gone, or its descriptor is something else."""
        path = f"/proc/{pid}/fd/{fd}"
        if layout.NAME not in os.readlink(path):
            raise OSError(f"{path} is not an operation log")
        return cls(os.open(path, os.O_RDONLY))

    def close(self) -> None:
        """An inspection that still holds it then finds no log."""
        os.close(self._fd)
        self._fd = -1

    def read(self, tail: int) -> OperationLog | None:
        """With the last `tail` entries. None if the rank does not record."""
        header = self._header()
        if not header[layout.RECORDING]:
            return None
        issued, completions = header[layout.ISSUED], header[layout.COMPLETIONS]
        self.issued = issued
        numbers = range(max(issued - min(tail, LONGEST_TAIL), 0) + 1, issued + 1)
        ring = self._entries(RING_AT, RING, numbers.start, len(numbers))
        used = 2 + header[layout.WAITS_USED]
        slots = self._entries(layout.LOST_WAIT_AT, used, 0, used)
        # After the entries, so that every counter which they name is known.
        counts, pools = self._counts()
        # After the counts, so that these explain whatever is missing there.
        flags = self._words(0, layout.HEADER_WORDS)
        lost, failed, *waits = map(self._decode, slots)
        recent = (
            entry
            for number, entry in zip(numbers, map(self._decode, ring), strict=True)
            if entry and entry.number == number and entry.outcome != Completion.REFUSED
        )
        ordered = sorted(filter(None, waits), key=lambda wait: wait.issued)
        main = header[layout.MAIN_THREAD]
        communicators = (each.communicator for each in self._counters.values())
        return OperationLog(
            {each.key: each for each in communicators if each},
            counts,
            tuple(recent),
            tuple(wait for wait in ordered if wait.thread == main),
            tuple(wait for wait in ordered if wait.thread != main),
            failed if header[layout.FAILED_AT] == completions else None,
            issued,
            completions,
            not flags[layout.INCOMPLETE],
            time.monotonic(),
            pools,
            bool(flags[layout.FORGETFUL]),
            frozenset(self._destroyed),
            lost,
        )

    def totals(self) -> WaitTotals | None:
        """A wait that ends during the read may be missed until the next, and never counts twice."""
        header = self._header()
        all_reduces = header[layout.ALL_REDUCES], header[layout.ALL_REDUCES + 1]
        if not (header[layout.RECORDING] or any(all_reduces)):
            return None
        each, (counts, pools) = layout.TOTALS, self._counts()
        size = (1 + max((c.slot for c in self._counters.values()), default=0)) * each * WORD
        seconds = memoryview(os.pread(self._fd, size, layout.TOTALS_AT)).cast("d").tolist()
        waits = self._wait_bodies(header)
        outermost, now = {body[3]: body for body in waits}, time.monotonic()
        for thread, (counter, *_, began, detail) in outermost.items():
            known = self._counters.get(counter % _IDS)
            elsewhere = thread != header[layout.MAIN_THREAD]
            at = (known.slot if known else 0) * each + detail[0] + elsewhere
            seconds[at] += max(now - began, 0)
        mutual = {}
        for slot, series, *_ in self._counters.values():
            at = slot * each + layout.MUTUAL
            if series.role == COLLECTIVE and any(pair := seconds[at : at + 2]):
                mutual[series.group] = MutualWaits(counts[series], *pair)
        transfers: Counter[int] = Counter()
        for series, count in counts.items():
            if series.role in (SEND, RECV):
                transfers[series.peer] += count
        for series, pool in pools.items():
            transfers[series.peer] += pool.issued
        return WaitTotals(
            now,
            sum(seconds[::2]),
            mutual,
            transfers=dict(transfers),
            all_reduces=all_reduces,
            completions=header[layout.COMPLETIONS],
            longest_wait=now - waits[-1][6] if waits else 0.0,
        )

    def digests(self, rank: int, wanted: Wanted) -> Digests | None:
        """The latest mark of each series, and what the history still has of what is `wanted`."""
        header = self._header()
        if not header[layout.RECORDING]:
            return None
        self._counts()
        history, slots = HistoryReader(self._fd), self._table()[1]
        latest = history.latest_marks(max(slots.values(), default=0))
        slots = self._table()[1]  # A slot that has changed hands meanwhile has another's mark.
        groups = {
            each.series.group: each.communicator
            for each in self._counters.values()
            if each.communicator
        }
        marks, histories = list[Mark](), {}
        for number, (slot, series, _, is_pool) in self._counters.items():
            used = groups.get(series.group)
            if is_pool or number not in slots or not (used and is_compared(series, used)):
                continue
            if (mark := latest[slot]) is None:
                continue
            marks.append(mark_of(rank, series, used, *mark))
            key, size, _, _ = marks[-1]
            if 0 < (asked := wanted.marks.get(key, 0)) < mark[0]:
                found = history.records(number, asked, asked, mark[0])
                marks += [(key, size, asked, each.digest) for each in found]
            if (span := wanted.histories.get(key)) and (not span.ranks or rank in span.ranks):
                records = history.records(number, span.first, span.last, mark[0])
                indices, kinds = history.describe(records, span)
                operations = tuple(
                    Operation._make((0, series, 0, *fields, self._site(site), *_UNTIMED))
                    for site, fields in kinds
                )
                histories[key] = History(used, span.first, indices, operations)
        is_waiting = any(
            time.monotonic() - body[6] >= _A_WHILE for body in self._wait_bodies(header)
        )
        return Digests(marks, histories, is_waiting, self._words(layout.LOST_WAIT_AT, 1)[0])

    def _wait_bodies(self, header: list[int]) -> list[tuple[Any, ...]]:
        """Those of the waits that go on, the youngest first."""
        slots = self._entries(layout.WAITS_AT, layout.WAITS, 0, header[layout.WAITS_USED])
        bodies = (BODY.unpack_from(slot, WORD) for slot in slots if slot)
        return sorted(bodies, key=lambda body: -body[6])

    def _header(self) -> list[int]:
        return self._words(0, layout.HEADER_WORDS) if self._fd >= 0 else [0] * layout.HEADER_WORDS

    def _words(self, at: int, count: int) -> list[int]:
        return memoryview(os.pread(self._fd, count * WORD, at)).cast("q").tolist()

    def _text(self, at: int) -> bytes:
        (length,) = layout.LENGTH.unpack(os.pread(self._fd, layout.LENGTH.size, at))
        return os.pread(self._fd, min(length, layout.SIZE), at + layout.LENGTH.size)

    def _entries(self, base: int, size: int, first: int, count: int) -> list[bytes | None]:
        """None for an empty slot, and for one that changed between two reads."""

        def read() -> bytes:
            start = first % size
            before_the_wrap = min(count, size - start)
            data = os.pread(self._fd, before_the_wrap * ENTRY, base + start * ENTRY)
            return data + os.pread(self._fd, (count - before_the_wrap) * ENTRY, base)

        once, twice = read(), read()
        entries = ((at, once[at : at + ENTRY]) for at in range(0, len(once), ENTRY))
        return [
            entry if any(entry[:WORD]) and twice.startswith(entry, at) else None
            for at, entry in entries
        ]

    def _table(self) -> tuple[list[int], dict[int, int]]:
        """The counters' words, and the slot of each id."""
        (used,) = self._words(layout.COUNTERS_USED * WORD, 1)
        words = self._words(layout.COUNTERS_AT, COUNTER_WORDS * (used + 1))
        return words, {n: slot for slot, n in enumerate(words[layout.ID :: COUNTER_WORDS]) if n}

    def _counts(self) -> tuple[dict[Series, int], dict[Series, TagPool]]:
        """A slot may go to another counter at any moment, and its description with it.

        So what is read of a new counter holds only if its id was there both before and after.
        """
        words, slots = self._table()
        if new := [number for number in slots if number not in self._counters]:
            words, slots = self._table()
            places = {n: slots[n] * COUNTER_WORDS + layout.DESCRIPTION for n in new if n in slots}
            texts = {number: self._text(words[at]) for number, at in places.items()}
            words, slots = self._table()
            self._counters |= {n: _describe(slots[n], texts[n]) for n in texts if n in slots}
        for number in self._counters.keys() - slots.keys():
            del self._counters[number]
        counts, pools, self._destroyed = {}, {}, set()
        for slot, series, _, is_pool in self._counters.values():
            at = slot * COUNTER_WORDS
            if is_pool:
                pools[series] = TagPool(words[at + layout.COUNT], words[at + layout.WEIGHT])
            else:
                counts[series] = words[at + layout.COUNT]
                if words[at + layout.DESTROYED]:
                    self._destroyed.add(series.group)
        return counts, pools

    def _series(self, counter: int) -> Series | None:
        tag, number = divmod(counter, _IDS)
        if (known := self._counters.get(number)) is None:
            return None
        return known.series._replace(tag=tag) if known.is_pool else known.series

    def _site(self, at: int) -> Stack:
        if at not in self._sites:
            self._sites[at] = tuple(Frame(*frame) for frame in marshal.loads(self._text(at)))
        return self._sites[at]

    def _decode(self, entry: bytes | None) -> Operation | None:
        if entry is None:
            return None
        (number,) = memoryview(entry)[:WORD].cast("q")
        counter, site, sequence, *rest, detail = BODY.unpack_from(entry, WORD)
        what = (
            number,
            self._series(counter),
            sequence,
            *layout.decode_detail(detail),
            self._site(site),
        )
        return Operation._make((*what, *rest, *ENDING.unpack_from(entry, ENDING_AT)))
