"""A rank's end of its log. An operation costs it a few stores to memory: no lock, no system call.

Any thread may write. Each statement that stores is whole under the GIL, and a word that two threads
share is always stored from the newest value.
"""

import contextlib
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from time import monotonic

from ..diagnosis.digests import MASK, MULTIPLIER
from ..diagnosis.operations import COLLECTIVE, OUR_STORE, STREAM, Communicator, Completion, Series
from ..system.syscalls import memfd_create, remap
from . import layout
from .counters import UNKNOWN, CounterTable, SeriesCounter
from .history import DetailTable
from .layout import (
    BODY,
    COMPLETIONS,
    ENDING,
    ENDING_AT,
    ENTRY,
    HISTORY,
    HISTORY_AT,
    ISSUED,
    RING,
    RING_AT,
    WORD,
)
from .sites import CallSites, Site
from .text import TextArea

_pack_body, _pack_ending = BODY.pack, ENDING.pack_into
_pack_unended = struct.Struct(f"{BODY.format}{ENDING.size}x").pack
_pack_ended = struct.Struct(BODY.format + ENDING.format[1:]).pack
_pack_record, _pack_mark, _RECORD = (
    layout.RECORD.pack_into,
    layout.MARK.pack_into,
    layout.RECORD.size,
)
_THREAD, _TIME, _ENTRY_WORDS = layout.THREAD_WORD, layout.TIME_WORD, ENTRY // WORD
_DONE = int(Completion.DONE)
#: The number of a wait that is no entry of the ring.
_NO_ENTRY = -1
_writers: "weakref.WeakSet[LogWriter]" = weakref.WeakSet()


def _place(at: int) -> tuple[int, slice]:
    """For the entry at this offset: the word that has its number, and the bytes after that."""
    return at // WORD, slice(at + WORD, at + ENTRY)


_RING_PLACES = [_place(RING_AT + index * ENTRY) for index in range(RING)]


def _disown() -> None:
    """A forked child writes on into memory of its own, also to end what its parent began."""
    for writer in _writers:
        remap(writer._memory, None)
    _writers.clear()


os.register_at_fork(after_in_child=_disown)


#: Its number, counter, site, sequence, queue, limit and detail; and the slot of a wait on it, or 0.
Entry = tuple[int, SeriesCounter, Site, int, int, float, bytes, int]


class LogWriter:
    """Is made on the rank's main thread. Its observer opens `fd` through /proc."""

    def __init__(
        self,
        on_loss: Callable[[str], None] = lambda reason: None,
        current_stream: Callable[[int], int] = lambda stream: stream,
    ) -> None:
        """`on_loss` is told why, once, if the log can no longer count all operations.

        `current_stream` gives the stream that is now current on the GPU of the given one.
        """
        self._on_loss, self._current_stream = on_loss, current_stream
        self.fd = memfd_create(layout.NAME)
        try:
            os.ftruncate(self.fd, layout.SIZE)
            # Never closed, since a thread that is left behind may still end its wait.
            self._memory = mmap.mmap(-1, layout.SIZE, mmap.MAP_PRIVATE)
            remap(self._memory, self.fd)
        except OSError:
            os.close(self.fd)
            raise
        self._words = memoryview(self._memory).cast("q")
        self._seconds = memoryview(self._memory).cast("d")
        self._words[layout.MAIN_THREAD] = self.main_thread = get_ident()
        #: The slots for waits that have ever been used, by offset, and those that are free now.
        self._wait_places: dict[int, tuple[int, slice]] = {}
        self._free: list[int] = []
        self._unused_slots = iter(range(layout.WAITS_AT, RING_AT, ENTRY))
        #: The thread in each slot, or 0.
        self._waiters = self._words[layout.WAITS_AT // WORD + _THREAD :: _ENTRY_WORDS]
        #: Operations issued so far.
        self.issued = 0
        #: How often `lose_count` has been called.
        self.counts_lost = 0
        self.sites = CallSites(TextArea(self._memory, layout.SITES_AT, layout.SITE_BYTES).store)
        self._find_site = self.sites.find
        self._details = DetailTable(self._memory)
        self.counters = CounterTable(self._memory, self._out_of_counters)
        self.uncounted = self.counters.uncounted
        #: For operations that meet nobody.
        self.alone = SeriesCounter()
        self.our_store = self.counters.counter(OUR_STORE)
        _writers.add(self)

    def follow(self, thread: int) -> None:
        """Takes that thread for the rank's main one."""
        self._words[layout.MAIN_THREAD] = self.main_thread = thread

    def start(self) -> None:
        """Until this, the observer takes the log for absent."""
        self._words[layout.RECORDING] = 1

    def stop(self) -> None:
        """The observer takes it for absent again."""
        self._words[layout.RECORDING] = 0

    def close(self) -> None:
        _writers.discard(self)
        remap(self._memory, None)
        os.close(self.fd)

    @property
    def is_recording(self) -> bool:
        return bool(self._words[layout.RECORDING])

    @property
    def complete(self) -> bool:
        return not self._words[layout.INCOMPLETE]

    def mark_incomplete(self, reason: str) -> None:
        """No further series is counted, and a count that is missing proves nothing."""
        if self.complete:
            self._words[layout.INCOMPLETE] = 1
            self._on_loss(reason)

    def _out_of_counters(self) -> None:
        self.mark_incomplete("it has used up the log's counters")

    @property
    def is_waiting(self) -> bool:
        """On any thread."""
        return len(self._free) < len(self._wait_places)

    def main_wait_began(self) -> float:
        """When the main thread began its oldest wait. 0 if it is in none."""
        own = (at for at in self._waits() if self._words[at + _THREAD] == self.main_thread)
        return min((self._seconds[at + _TIME] for at in own), default=0.0)

    def waiting_threads(self) -> set[int]:
        """Those that wait in an operation, whose end will show in the log."""
        return {self._words[at + _THREAD] for at in self._waits() if self._words[at] > 0}

    def _waits(self) -> list[int]:
        return [word for word, _ in list(self._wait_places.values()) if self._words[word]]

    def count_all_reduce(self, fast: bool) -> None:
        self._words[layout.ALL_REDUCES + fast] += 1

    def forget_all_reduces(self) -> None:
        self._words[layout.ALL_REDUCES] = self._words[layout.ALL_REDUCES + 1] = 0

    def collectives(self, communicator: Communicator) -> SeriesCounter:
        return self.counters.counter(Series(communicator.key), communicator)

    def lose_count(self, counter: SeriesCounter) -> None:
        """Some of its operations will go unrecorded."""
        self._words[counter.word] = counter.issued = UNKNOWN
        counter.stop_comparing(self._words)
        self.counts_lost += 1

    def lose_all_counts(self, reason: str) -> None:
        """Operations of any series may go unrecorded from now on."""
        self.mark_incomplete(reason)
        for counter in (*self.counters.by_series.values(), *self.counters.pools.values()):
            self.lose_count(counter)

    def _new_slot(self) -> int:
        """A slot for a wait. If there is none the log ends, as an unseen wait looks like work."""
        if not (slot := next(self._unused_slots, 0)):
            self.stop()
            self.mark_incomplete(f"it has more than {layout.WAITS:,} waits at once")
            return 0
        self._wait_places[slot] = _place(slot)
        self._words[layout.WAITS_USED] = len(self._wait_places)
        return slot

    def begin(
        self, counter: SeriesCounter, detail: bytes, queue: int = 0, limit: float = 0.0
    ) -> Entry:
        """Issues an operation, and waits in it. Flat, as calls are most of the cost."""
        site = self._find_site(2, thread := get_ident())
        now, memory, words, free = monotonic(), self._memory, self._words, self._free
        queue = queue or thread
        self.issued = number = self.issued + 1
        counter.issued = sequence = counter.issued + 1
        body = _pack_unended(counter.id, site[0], sequence, thread, queue, limit, now, detail)
        word, rest = _RING_PLACES[number % RING]
        memory[rest] = body
        words[word] = number
        words[counter.word] = counter.issued
        words[ISSUED] = self.issued
        if slot := free.pop() if free else self._new_slot():
            word, rest = self._wait_places[slot]
            memory[rest] = body
            words[word] = number
        return number, counter, site, sequence, queue, limit, detail, slot

    def accept(self, entry: Entry) -> None:
        """The backend has taken the operation, so it is compared with the other members'."""
        number, counter, (site, site_weight), sequence, _, _, detail, _ = entry
        if not counter.issued == sequence == counter.accepted + 1:
            # Two threads were issuing at once, and only the backend knows which came first.
            counter.stop_comparing(self._words)
        detail_number, weight = self._details[detail]
        counter.accepted = count = counter.accepted + 1
        counter.digest = digest = (counter.digest * MULTIPLIER + weight + site_weight) & MASK
        at, memory = HISTORY_AT + number % HISTORY * _RECORD, self._memory
        _pack_record(memory, at, counter.id, count, digest, site, detail_number)
        count, digest = counter.accepted, counter.digest
        _pack_mark(memory, counter.mark, count, digest, count ^ digest)

    def record(self, counter: SeriesCounter, detail: bytes, began: float) -> None:
        """`begin`, `accept` and `end` in one, for an operation that ran without a long wait.

        Only one thread at a time may use the counter. Flat, as calls are most of the cost.
        """
        site, site_weight = self._find_site(3, thread := get_ident())
        detail_number, weight = self._details[detail]
        now, memory, words, id = monotonic(), self._memory, self._words, counter.id
        self.issued = number = self.issued + 1
        counter.issued = counter.accepted = words[counter.word] = count = counter.issued + 1
        counter.digest = digest = (counter.digest * MULTIPLIER + weight + site_weight) & MASK
        word, rest = _RING_PLACES[number % RING]
        memory[rest] = _pack_ended(
            id, site, count, thread, thread, 0.0, began, detail, _DONE, number, now, 0
        )
        words[word] = number
        words[ISSUED] = self.issued
        words[COMPLETIONS] += 1
        at = HISTORY_AT + number % HISTORY * _RECORD
        _pack_record(memory, at, id, count, digest, site, detail_number)
        _pack_mark(memory, counter.mark, count, digest, count ^ digest)
        used = len(self._wait_places)
        if len(self._free) == used or thread not in self._waiters[:used]:
            self._seconds[counter.totals + detail[0] + (thread != self.main_thread)] += now - began

    def wait(self, entry: Entry, limit: float = 0.0) -> Entry:
        """This thread waits for an earlier operation. The wait outlasts the entry in the ring."""
        number, counter, site, sequence, queue, own_limit, detail, _ = entry
        limit = limit or own_limit
        body = _pack_body(
            counter.id, site[0], sequence, get_ident(), queue, limit, monotonic(), detail
        )
        if slot := self._free.pop() if self._free else self._new_slot():
            self._memory[slot + WORD : slot + ENDING_AT] = body
            self._words[slot // WORD] = number
        return number, counter, site, sequence, queue, limit, detail, slot

    def wait_in(self, detail: bytes, limit: float = 0.0, *, our_store: bool = False) -> Entry:
        """A wait that is no entry, so that polling can't push operations out of the ring."""
        counter = self.our_store if our_store else self.uncounted
        return self.wait(
            (_NO_ENTRY, counter, self._find_site(2, get_ident()), 0, 0, limit, detail, 0)
        )

    @contextlib.contextmanager
    def waiting(self, entry: Entry) -> Iterator[None]:
        """Ends the wait with the block."""
        try:
            yield
        except BaseException:
            self.fail(entry)
            raise
        self.end(entry)

    def is_pending(self, entry: Entry) -> bool:
        at = RING_AT + entry[0] % RING * ENTRY
        return self._words[at // WORD] != entry[0] or not self._words[(at + ENDING_AT) // WORD]

    def leave(self, entry: Entry) -> None:
        """The wait is over, and the operation is not."""
        self._leave(entry, monotonic())

    def _leave(self, entry: Entry, now: float) -> None:
        if slot := entry[7]:
            word, words, seconds, free = slot // WORD, self._words, self._seconds, self._free
            thread, began = words[word + _THREAD], seconds[word + _TIME]
            words[word] = words[word + _THREAD] = 0
            free.append(slot)
            used = len(self._wait_places)
            if len(free) == used or thread not in self._waiters[:used]:  # An outer wait covers it.
                seconds[entry[1].totals + entry[6][0] + (thread != self.main_thread)] += now - began

    def end(self, entry: Entry) -> None:
        """The wait has returned, so what the current queue gets from now on runs after it."""
        number, words = entry[0], self._words
        self._leave(entry, now := monotonic())
        outcome, bound = entry[1].outcome, 0
        if outcome != _DONE:
            bound = self._current_stream(entry[4]) if entry[4] >= STREAM else get_ident()
        at = RING_AT + number % RING * ENTRY
        if words[at // WORD] == number:
            _pack_ending(self._memory, at + ENDING_AT, outcome, self.issued, now, bound)
        if number > 0 or get_ident() == self.main_thread:  # A thread's polling is no progress.
            words[COMPLETIONS] += 1

    def fail(self, entry: Entry, *, refused: bool = False) -> None:
        """The wait has raised. An operation that was `refused` has not taken its turn."""
        number, counter, _, sequence, _, _, _, slot = entry
        words = self._words
        if slot:
            words[layout.FAILED_AT] = words[COMPLETIONS]
            self._copy_wait(slot, layout.FAILED_WAIT_AT)
            if not refused and self._has_lost_a_peer(entry):
                self._copy_wait(slot, layout.LOST_WAIT_AT)
        self.leave(entry)
        if refused:
            counter.take_back(sequence, words)
        elif counter.accepted < sequence:  # Nothing shows whether the backend has counted it.
            counter.stop_comparing(words)
        at = RING_AT + number % RING * ENTRY
        if words[at // WORD] == number:
            outcome = Completion.REFUSED if refused else Completion.FAILED
            _pack_ending(self._memory, at + ENDING_AT, outcome, 0, monotonic(), 0)

    def _copy_wait(self, slot: int, to: int) -> None:
        self._words[to // WORD] = 0
        self._memory[to + WORD : to + ENTRY] = self._memory[slot + WORD : slot + ENTRY]
        self._words[to // WORD] = self._words[slot // WORD]

    def _has_lost_a_peer(self, entry: Entry) -> bool:
        """Whether a wait that has raised was one that the rank's work depends on.

        One that has used up its own limit was a poll. A daemon, or a thread that listens for
        messages, is often still waiting when a healthy job ends.
        """
        _, counter, _, _, _, limit, _, slot = entry
        if (
            not counter.communicator
            or 0 < limit <= monotonic() - self._seconds[slot // WORD + _TIME]
        ):
            return False
        is_collective = counter.series is not None and counter.series.role == COLLECTIVE
        lasts = not threading.current_thread().daemon
        return get_ident() == self.main_thread or (is_collective and lasts)


def without_wait(entry: Entry) -> Entry:
    """To end it once more, or after `leave`."""
    return *entry[:7], 0
