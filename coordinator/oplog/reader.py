"""Reads a log from outside: its rank may be running, holding the GIL, stopped or dead."""

import marshal
import os
import time
from collections import Counter
from functools import lru_cache
from typing import Any, Self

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
    WaitTotals,
)
from . import layout
from .layout import BODY, ENDING, ENDING_AT, ENTRY, RING, RING_AT, WORD

#: The most entries that a read gives. The rest of the ring is room for the writer to go on in.
LONGEST_TAIL = RING // 4


@lru_cache(1024)
def _decode_detail(detail: bytes) -> Any:
    return marshal.loads(detail[1:])


class LogReader:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        #: The operations that had been issued at the last read.
        self.issued = 0
        #: By counter. These never change once they are written.
        self._series: list[Series | None] = [None]
        self._communicators: dict[str, Communicator] = {}
        self._sites: dict[int, Stack] = {0: ()}

    @classmethod
    def attach(cls, pid: int, fd: int) -> Self:
        """Raises `OSError` if that process has gone, or its descriptor is something else."""
        path = f"/proc/{pid}/fd/{fd}"
        if layout.NAME not in os.readlink(path):
            raise OSError(f"{path} is not an operation log")
        return cls(os.open(path, os.O_RDONLY))

    def close(self) -> None:
        os.close(self._fd)

    def read(self, tail: int) -> OperationLog | None:
        """With the last `tail` entries. None if the rank does not record."""
        header = self._words(0, layout.HEADER_WORDS)
        if not header[layout.RECORDING]:
            return None
        issued, completions = header[layout.ISSUED], header[layout.COMPLETIONS]
        self.issued = issued
        numbers = range(max(issued - min(tail, LONGEST_TAIL), 0) + 1, issued + 1)
        ring = self._entries(RING_AT, RING, numbers.start, len(numbers))
        slots = self._entries(layout.FAILED_WAIT_AT, 1 + layout.WAITS, 0, 1 + layout.WAITS)
        # After the entries, so that every counter which they name is known.
        counts = self._counts()
        failed, *waits = map(self._decode, slots)
        recent = (
            entry
            for number, entry in zip(numbers, map(self._decode, ring), strict=True)
            if entry and entry.number == number and entry.outcome != Completion.REFUSED
        )
        ordered = sorted(filter(None, waits), key=lambda wait: wait.issued)
        main = header[layout.MAIN_THREAD]
        return OperationLog(
            dict(self._communicators),
            counts,
            tuple(recent),
            tuple(wait for wait in ordered if wait.thread == main),
            tuple(wait for wait in ordered if wait.thread != main),
            failed if header[layout.FAILED_AT] == completions else None,
            issued,
            completions,
            not header[layout.INCOMPLETE],
            time.monotonic(),
        )

    def totals(self) -> WaitTotals | None:
        """A wait that ends during the read may be missed until the next, and never counts twice."""
        header = self._words(0, layout.HEADER_WORDS)
        all_reduces = header[layout.ALL_REDUCES], header[layout.ALL_REDUCES + 1]
        if not (header[layout.RECORDING] or any(all_reduces)):
            return None
        each, counts = layout.TOTALS, self._counts()
        data = os.pread(self._fd, len(self._series) * each * WORD, layout.TOTALS_AT)
        seconds = memoryview(data).cast("d").tolist()
        slots = filter(None, self._entries(layout.WAITS_AT, layout.WAITS, 0, layout.WAITS))
        waits = sorted((BODY.unpack_from(slot, WORD) for slot in slots), key=lambda body: -body[6])
        outermost, now = {body[3]: body for body in waits}, time.monotonic()
        for thread, (counter, *_, began, detail) in outermost.items():
            if counter < len(self._series):
                elsewhere = thread != header[layout.MAIN_THREAD]
                seconds[counter * each + detail[0] + elsewhere] += max(now - began, 0)
        pairs = zip(seconds[layout.MUTUAL :: each], seconds[layout.MUTUAL + 1 :: each], strict=True)
        mutual = {
            series.group: MutualWaits(counts[series], *pair)
            for series, pair in zip(self._series, pairs, strict=True)
            if series and series.role == COLLECTIVE and any(pair)
        }
        transfers: Counter[int] = Counter()
        for series, count in counts.items():
            if series.role in (SEND, RECV):
                transfers[series.peer] += count
        return WaitTotals(now, sum(seconds[::2]), mutual, 0.0, dict(transfers), all_reduces)

    def _words(self, at: int, count: int) -> list[int]:
        return memoryview(os.pread(self._fd, count * WORD, at)).cast("q").tolist()

    def _text(self, at: int) -> Any:
        (length,) = layout.LENGTH.unpack(os.pread(self._fd, layout.LENGTH.size, at))
        return marshal.loads(os.pread(self._fd, length, at + layout.LENGTH.size))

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

    def _counts(self) -> dict[Series, int]:
        (used,) = self._words(layout.COUNTERS_USED * WORD, 1)
        words = self._words(layout.COUNTERS_AT, 2 * (used + 1))
        for at in words[2 * len(self._series) + 1 :: 2]:
            series, described = self._text(at)
            self._series.append(Series(*series))
            if described:
                key, label, members, *rest = described
                members = range(*members) if isinstance(members, list) else members
                self._communicators[key] = Communicator(key, label, members, *rest)
        return {key: count for key, count in zip(self._series, words[::2], strict=True) if key}

    def _site(self, at: int) -> Stack:
        if at not in self._sites:
            self._sites[at] = tuple(Frame(*frame) for frame in self._text(at))
        return self._sites[at]

    def _decode(self, entry: bytes | None) -> Operation | None:
        if entry is None:
            return None
        (number,) = memoryview(entry)[:WORD].cast("q")
        counter, site, sequence, *rest, detail = BODY.unpack_from(entry, WORD)
        what = number, self._series[counter], sequence, *_decode_detail(detail), self._site(site)
        return Operation._make((*what, *rest, *ENDING.unpack_from(entry, ENDING_AT)))
