"""A rank's end of its log. An operation costs it a few stores to memory: no lock, no system call.

Any thread may write. Each statement that stores is whole under the GIL, and a word that two threads
share is always stored from the newest value.
"""

import contextlib
import marshal
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from threading import get_ident
from time import monotonic
from typing import Any

from ..diagnosis.operations import COLLECTIVE, OUR_STORE, Communicator, Completion, Series
from ..system.syscalls import memfd_create, remap
from . import layout
from .layout import BODY, COMPLETIONS, ENDING, ENDING_AT, ENTRY, ISSUED, RING, RING_AT, WORD
from .sites import CallSites

_pack_body, _pack_ending = BODY.pack, ENDING.pack_into
_pack_unended = struct.Struct(f"{BODY.format}{ENDING.size}x").pack
_THREAD, _TIME, _WAITS = layout.THREAD_WORD, layout.TIME_WORD, layout.WAITS
_QUEUED, _DONE = int(Completion.QUEUED), int(Completion.DONE)
#: The number of a wait that is no entry of the ring.
_NO_ENTRY = -1
_writers: "weakref.WeakSet[LogWriter]" = weakref.WeakSet()


def _places(base: int, count: int) -> dict[int, tuple[int, slice]]:
    """By the offset of each entry: the word that has its number, and the bytes after that."""
    offsets = range(base, base + count * ENTRY, ENTRY)
    return {at: (at // WORD, slice(at + WORD, at + ENTRY)) for at in offsets}


_RING_PLACES = list(_places(RING_AT, RING).values())
_WAIT_PLACES = _places(layout.WAITS_AT, layout.WAITS)


def _disown() -> None:
    """A forked child writes on into memory of its own, also to end what its parent began."""
    for writer in _writers:
        remap(writer._memory, None)
    _writers.clear()


os.register_at_fork(after_in_child=_disown)


class SeriesCounter:
    """Numbers the operations of one series."""

    __slots__ = ("communicator", "index", "issued", "outcome", "series", "totals", "word")

    def __init__(self, index: int, series: Series | None, communicator: Communicator | None):
        self.index, self.series, self.communicator = index, series, communicator
        self.word = layout.COUNTERS_AT // WORD + 2 * index
        self.totals = layout.TOTALS_AT // WORD + layout.TOTALS * index
        self.issued = 0
        #: What it means that a wait has returned.
        self.outcome = _DONE if communicator is None or communicator.blocking else _QUEUED


#: Its number, counter, site, sequence, queue, limit and detail; and the slot of a wait on it, or 0.
Entry = tuple[int, SeriesCounter, int, int, int, float, bytes, int]


class LogWriter:
    """Made on the thread that runs steps. The agent opens `fd` through /proc."""

    def __init__(self) -> None:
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
        self._free = [layout.WAITS_AT + slot * ENTRY for slot in reversed(range(layout.WAITS))]
        self._adding = threading.RLock()
        self._text_end = layout.TEXT_AT
        #: Operations issued so far.
        self.issued = 0
        self.sites = CallSites(self._store_text)
        self._find_site = self.sites.find
        #: For operations whose other side is unknown.
        self.uncounted = SeriesCounter(0, None, None)
        self.counters: dict[Series, SeriesCounter] = {}
        self.our_store = self.counter(OUR_STORE)
        _writers.add(self)

    def start(self) -> None:
        """Until this, the agent takes the log for absent."""
        self._words[layout.RECORDING] = 1

    def close(self) -> None:
        _writers.discard(self)
        remap(self._memory, None)
        os.close(self.fd)

    @property
    def complete(self) -> bool:
        return not self._words[layout.INCOMPLETE]

    def mark_incomplete(self) -> None:
        self._words[layout.INCOMPLETE] = 1

    @property
    def is_waiting(self) -> bool:
        """On any thread."""
        return len(self._free) < layout.WAITS

    def count_all_reduce(self, fast: bool) -> None:
        self._words[layout.ALL_REDUCES + fast] += 1

    def forget_all_reduces(self) -> None:
        self._words[layout.ALL_REDUCES] = self._words[layout.ALL_REDUCES + 1] = 0

    def collectives(self, communicator: Communicator) -> SeriesCounter:
        return self.counter(Series(communicator.key), communicator)

    def counter(self, series: Series, communicator: Communicator | None = None) -> SeriesCounter:
        """The same one each time. Each tag has its own until half of them are taken."""
        with self._adding:
            index = len(self.counters) + 1
            if series not in self.counters and series.tag and index > layout.COUNTERS // 2:
                series = series._replace(tag=None)
            if known := self.counters.get(series):
                return known
            described = _plain(communicator) if communicator and series.role == COLLECTIVE else None
            at = index < layout.COUNTERS and self._store_text((tuple(series), described))
            if not at:
                self.mark_incomplete()
                return self.uncounted
            counter = self.counters[series] = SeriesCounter(index, series, communicator)
            self._words[counter.word + 1] = at
            self._words[layout.COUNTERS_USED] = index
            return counter

    def lose_count(self, counter: SeriesCounter) -> None:
        """Some of its operations will go unrecorded."""
        self._words[counter.word] = counter.issued = -(1 << 62)

    def _store_text(self, value: Any) -> int:
        data = marshal.dumps(value)
        data = layout.LENGTH.pack(len(data)) + data
        with self._adding:
            at, end = self._text_end, self._text_end + len(data)
            if end > layout.SIZE:
                return 0
            self._memory[at:end], self._text_end = data, end
        return at

    def begin(
        self, counter: SeriesCounter, detail: bytes, queue: int = 0, limit: float = 0.0
    ) -> Entry:
        """Issues an operation, and waits in it. Flat, as calls are most of the cost."""
        site = self._find_site(2, thread := get_ident())
        now, memory, words, free = monotonic(), self._memory, self._words, self._free
        queue = queue or thread
        self.issued = number = self.issued + 1
        counter.issued = sequence = counter.issued + 1
        body = _pack_unended(counter.index, site, sequence, thread, queue, limit, now, detail)
        word, rest = _RING_PLACES[number % RING]
        memory[rest] = body
        words[word] = number
        words[counter.word] = counter.issued
        words[ISSUED] = self.issued
        if slot := free.pop() if free else 0:
            word, rest = _WAIT_PLACES[slot]
            memory[rest] = body
            words[word] = number
        return number, counter, site, sequence, queue, limit, detail, slot

    def wait(self, entry: Entry, limit: float = 0.0) -> Entry:
        """This thread waits for an earlier operation. The wait outlasts the entry in the ring."""
        number, counter, site, sequence, queue, own_limit, detail, _ = entry
        limit = limit or own_limit
        body = _pack_body(
            counter.index, site, sequence, get_ident(), queue, limit, monotonic(), detail
        )
        if slot := self._free and self._free.pop():
            self._memory[slot + WORD : slot + ENDING_AT] = body
            self._words[slot // WORD] = number
        return number, counter, site, sequence, queue, limit, detail, slot or 0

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
            words[word] = 0
            free.append(slot)
            if len(free) == _WAITS or not self._is_in_a_wait(thread):  # That one covers this.
                seconds[entry[1].totals + entry[6][0] + (thread != self.main_thread)] += now - began

    def _is_in_a_wait(self, thread: int) -> bool:
        unseen = _WAITS - len(self._free)
        for word, _ in _WAIT_PLACES.values():  # The first few are the ones in use.
            if self._words[word]:
                if self._words[word + _THREAD] == thread:
                    return True
                if not (unseen := unseen - 1):
                    break
        return False

    def end(self, entry: Entry) -> None:
        """The wait has returned, so what its queue gets from now on runs after it."""
        number, words = entry[0], self._words
        self._leave(entry, now := monotonic())
        at = RING_AT + number % RING * ENTRY
        if words[at // WORD] == number:
            ending = at + ENDING_AT
            _pack_ending(self._memory, ending, entry[1].outcome, self.issued, now)
        if number > 0 or get_ident() == self.main_thread:  # A thread's polling is no progress.
            words[COMPLETIONS] += 1

    def fail(self, entry: Entry, *, refused: bool = False) -> None:
        """The wait has raised. An operation that was `refused` has not taken its turn."""
        number, counter, _, sequence, _, _, _, slot = entry
        words, last = self._words, layout.FAILED_WAIT_AT
        if slot:
            words[last // WORD] = 0
            self._memory[last + WORD : last + ENTRY] = self._memory[slot + WORD : slot + ENTRY]
            words[layout.FAILED_AT], words[last // WORD] = words[COMPLETIONS], number
        self.leave(entry)
        if refused and counter.issued == sequence:
            words[counter.word] = counter.issued = sequence - 1
        at = RING_AT + number % RING * ENTRY
        if words[at // WORD] == number:
            outcome = Completion.REFUSED if refused else Completion.FAILED
            _pack_ending(self._memory, at + ENDING_AT, outcome, 0, monotonic())


def without_wait(entry: Entry) -> Entry:
    """To end it once more, or after `leave`."""
    return *entry[:7], 0


def _plain(communicator: Communicator) -> tuple[object, ...]:
    key, label, members, *rest = communicator
    # marshal has no range, so a list stands for one.
    spaced = isinstance(members, range) and [members.start, members.stop, members.step]
    return str(key), str(label), spaced or tuple(members), *rest
