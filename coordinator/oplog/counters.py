"""The log's counters, which number each series of operations.

A job may use new tags and make new groups for ever, so neither may use the counters up. Tags that
come late share a few pools, and the counters of a group that is gone are given to later ones.
"""

import itertools
import mmap
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..diagnosis.operations import (
    ANY,
    COLLECTIVE,
    RECV,
    WEIGHT_MODULUS,
    Communicator,
    Completion,
    Series,
    pool_of,
    tag_weight,
)
from . import layout
from .text import TextArea

#: So many tags have a counter to themselves.
OWN_TAGS = 2048
#: So many groups keep their counters once they are gone, since other members may still be in them.
KEPT_GROUPS = 128
#: One that has been used keeps them for so many seconds too, in which its members are compared.
KEPT_SECONDS = 3.0
#: A count that stays negative.
UNKNOWN = -(1 << 62)


class SeriesCounter:
    """Numbers the operations of one series. Without a series it leaves no count in the log."""

    __slots__ = (
        *("accepted", "communicator", "digest", "id", "issued", "mark", "outcome", "reported"),
        *("series", "slot", "totals", "word"),
    )

    def __init__(self, series: Series | None = None, communicator: Communicator | None = None):
        self.series, self.communicator = series, communicator
        self.issued = 0
        #: The operations that the backend has taken, and their digest. The count is negative if
        #: it may be out of line with the other members'.
        self.accepted = self.digest = 0
        #: The count that the rank itself last told of.
        self.reported = 0
        #: What it means that a wait has returned.
        blocks = communicator is None or communicator.blocking
        self.outcome = int(Completion.DONE if blocks else Completion.QUEUED)
        self.place(0, 0)

    def place(self, slot: int, number: int) -> None:
        """Entries name it by `number`, which unlike its slot no later counter has."""
        self.slot, self.id = slot, number
        self.word = layout.COUNTERS_AT // layout.WORD + layout.COUNTER_WORDS * slot
        self.totals = layout.TOTALS_AT // layout.WORD + layout.TOTALS * slot
        self.mark = layout.MARKS_AT + layout.MARK.size * slot

    def stop_comparing(self, words: memoryview) -> None:
        words[self.mark // layout.WORD] = self.accepted = UNKNOWN

    def take_back(self, sequence: int, words: memoryview) -> None:
        """Frees the turn of an operation that the backend refused, unless a later one is taken."""
        if self.issued == sequence:
            words[self.word] = self.issued = sequence - 1


class PoolCounter(SeriesCounter):
    """Counts transfers with several tags, and sums the weights of those tags."""

    __slots__ = ("weight",)

    def __init__(self, series: Series, communicator: Communicator | None) -> None:
        super().__init__(series, communicator)
        self.weight = 0

    def add(self, tag: int, count: int, words: memoryview) -> int:
        """Returns the new count. A reader that sees only one of the two stores can't use them."""
        weight = count * tag_weight(tag)
        self.weight += weight
        self.issued = issued = self.issued + count
        words[self.word + layout.WEIGHT] = self.weight % WEIGHT_MODULUS
        words[self.word] = self.issued
        return issued


class _PooledTransfer(SeriesCounter):
    """Serves as the counter of one transfer that a pool has counted, and gives it its tag."""

    __slots__ = ("_pool", "_tag")

    def __init__(self, pool: PoolCounter, tag: int, words: memoryview) -> None:
        super().__init__(None, pool.communicator)
        self._pool, self._tag = pool, tag
        self.id, self.totals = pool.id | tag << layout.TAG_SHIFT, pool.totals
        self.issued = pool.add(tag, 1, words) - 1

    def take_back(self, sequence: int, words: memoryview) -> None:
        if self._pool.issued == sequence:
            self._pool.add(self._tag, -1, words)


class _GoneGroup(NamedTuple):
    """A group that is gone."""

    #: Those of its communicators.
    keys: Collection[str]
    #: The number of the log's last entry by then.
    last_entry: int
    kept_until: float


class CounterTable:
    def __init__(self, memory: mmap.mmap, on_full: Callable[[], None]) -> None:
        self._words, self._seconds = memoryview(memory).cast("q"), memoryview(memory).cast("d")
        self._text = TextArea(memory, layout.DESCRIPTIONS_AT, layout.DESCRIPTION_BYTES)
        self._on_full = on_full
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._free_slots: list[int] = []
        self._own_tags = 0
        #: The communicators on which the rank has received from anyone.
        self._open_to_anyone: set[str] = set()
        self._by_group: dict[str, list[SeriesCounter]] = defaultdict(list)
        self._released: deque[_GoneGroup] = deque()
        self.by_series: dict[Series, SeriesCounter] = {}
        self.pools: dict[Series, PoolCounter] = {}
        #: For operations whose other side is unknown, and those for which no counter was left.
        self.uncounted = SeriesCounter()
        #: No entry after the one with this number belongs to a group that has been forgotten.
        self.forgotten_until = 0

    def counter(self, series: Series, communicator: Communicator | None = None) -> SeriesCounter:
        """The counter for an operation of `series`. For a pooled tag, call this once for each."""
        with self._lock:
            if known := self.by_series.get(series):
                return known
            if series.role == RECV and series.peer == ANY:
                self._open(series.group)
            if series.tag and (pool := self.pools.get(pool_of(series))):
                return _PooledTransfer(pool, series.tag, self._words)
            if series.tag and self._own_tags >= OWN_TAGS:
                if not self._add(pool := PoolCounter(pool_of(series), communicator)):
                    return self.uncounted
                self.pools[pool_of(series)] = pool
                return _PooledTransfer(pool, series.tag, self._words)
            if not self._add(counter := SeriesCounter(series, communicator)):
                return self.uncounted
            self.by_series[series] = counter
            self._own_tags += bool(series.tag)
            if series.role == RECV and series.group in self._open_to_anyone:
                counter.stop_comparing(self._words)
            return counter

    def release(self, keys: Collection[str]) -> None:
        """These communicators, of one group, are gone. Takes no lock, as a finalizer calls it."""
        for key in keys:
            if counter := self.by_series.get(Series(key)):
                self._words[counter.word + layout.DESTROYED] = 1
        own = (each for key in keys for each in self._by_group.get(key, ()))
        kept = KEPT_SECONDS if any(each.accepted for each in own) else 0.0
        self._released.append(_GoneGroup(keys, self._words[layout.ISSUED], time.monotonic() + kept))

    def _open(self, key: str) -> None:
        """A receive from anyone takes a message that no count shows, so the rest no longer pair."""
        if key not in self._open_to_anyone:
            self._open_to_anyone.add(key)
            for each in self._by_group.get(key, ()):
                if each.series and each.series.role == RECV:
                    each.stop_comparing(self._words)

    def _add(self, counter: SeriesCounter) -> bool:
        # A series that once went uncounted would begin at a wrong number.
        if self._words[layout.INCOMPLETE]:
            return False
        now = time.monotonic()
        while len(self._released) > KEPT_GROUPS and self._released[0].kept_until <= now:
            self._forget_oldest()
        while not self._publish(counter):
            if not self._released:
                self._on_full()
                return False
            self._forget_oldest()
        return True

    def _publish(self, counter: SeriesCounter) -> bool:
        """Gives it a slot, if there is room."""
        words, series, used = self._words, counter.series, counter.communicator
        assert series
        if not self._free_slots and words[layout.COUNTERS_USED] + 1 >= layout.COUNTERS:
            return False
        described = _plain(used) if used and series.role == COLLECTIVE else None
        at = self._text.store((tuple(series), described, isinstance(counter, PoolCounter)))
        if not at:
            return False
        if not self._free_slots:
            words[layout.COUNTERS_USED] += 1
            self._free_slots.append(words[layout.COUNTERS_USED])
        counter.place(self._free_slots.pop(), next(self._ids))
        words[counter.word + layout.DESCRIPTION] = at
        words[counter.word + layout.ID] = counter.id
        self._by_group[series.group].append(counter)
        return True

    def _forget_oldest(self) -> None:
        keys, self.forgotten_until, _ = self._released.popleft()
        self._words[layout.FORGETFUL] = 1
        for key in keys:
            self._open_to_anyone.discard(key)
            for counter in self._by_group.pop(key, ()):
                self._forget(counter)

    def _forget(self, counter: SeriesCounter) -> None:
        words, seconds, series = self._words, self._seconds, counter.series
        assert series
        if isinstance(counter, PoolCounter):
            del self.pools[series]
        else:
            del self.by_series[series]
            self._own_tags -= bool(series.tag)
        slot, word, totals, mark = counter.slot, counter.word, counter.totals, counter.mark
        counter.place(0, 0)  # A handle or a graph may still hold it.
        words[word + layout.ID] = 0
        words[word] = words[word + layout.WEIGHT] = 0
        layout.MARK.pack_into(words, mark, 0, 0, 0)
        for kind in range(layout.TOTALS):  # The rank's total must not shrink.
            spent, seconds[totals + kind] = seconds[totals + kind], 0.0
            seconds[counter.totals + kind] += spent
        self._text.free(words[word + layout.DESCRIPTION])
        self._free_slots.append(slot)


def _plain(communicator: Communicator) -> tuple[object, ...]:
    key, label, members, *rest = communicator
    # marshal has no range, so a list stands for one.
    spaced = isinstance(members, range) and [members.start, members.stop, members.step]
    return str(key), str(label), spaced or tuple(members), *rest
