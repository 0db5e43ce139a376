"""Compares what the ranks have done together, while they go on. It does no I/O.

Its owner gives it marks, asks the observers what is `wanted`, and brings their answers. Equal
digests settle nearly everything. Only where they differ does it ask for the operations themselves.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..digests import Digests, Mark, SeriesKey, Wanted, is_transfer
from ..evidence import AllEvidence
from .findings import Disagreement, Oddity
from .readings import ARGUMENT_PAGES, ArgumentReading, Reading, SiteReading
from .tracks import SeriesTrack

#: So many questions in a row settle a doubt, even one that covers a whole history.
MOST_QUESTIONS = ARGUMENT_PAGES + 8
#: One question reads the operations of so many series.
_MOST_READINGS = 4
#: Sites that differ on purpose go on differing, so they are read only every so many questions.
_SITES_EVERY = 4
_MOST_ODDITIES = 8


class Compared(NamedTuple):
    disagreement: Disagreement | None
    #: Each is news.
    oddities: list[Oddity]


class Comparison:
    def __init__(self) -> None:
        self._tracks: dict[SeriesKey, SeriesTrack] = {}
        #: The series with new marks; and, in turn, those whose call sites have differed.
        self._changed: set[SeriesKey] = set()
        self._parted: dict[SeriesKey, None] = {}
        #: Those with any marks since the last question.
        self._noted: set[SeriesKey] = set()
        self._arguments: dict[SeriesKey, ArgumentReading] = {}
        self._sites: dict[SeriesKey, SiteReading] = {}
        self._asked: dict[SeriesKey, Reading] = {}
        #: Different collectives. Ranks that are stuck in those have a deadlock, and its verdict.
        self._maybe_stuck: list[Disagreement] = []
        self._told: set[object] = set()
        self._answers: Mapping[int, Digests] = {}
        self._questions = self._sites_due = 0
        #: Whether the last answers had any news.
        self.is_moving = False

    @property
    def is_behind(self) -> bool:
        """Whether all ranks of some series have done what has not been compared."""
        return any(track.is_behind for track in self._tracks.values())

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next question should follow at once."""
        return bool(self._arguments)

    @property
    def has_more_to_read(self) -> bool:
        return bool(self._arguments or self._parted or self._sites or self._maybe_stuck)

    def note(self, rank: int, marks: Iterable[Mark]) -> None:
        for key, size, count, digest in marks:
            if (track := self._tracks.get(key)) is None:
                track = self._tracks[key] = SeriesTrack(size)
            self._noted.add(key)
            if track.note(rank, count, digest):
                self._changed.add(key)

    def is_settled(self, counts: Mapping[SeriesKey, int], ranks: Collection[int] | None) -> bool:
        """Whether the series are known to agree up to these counts, or as far as all have come.

        `ranks` have just reported all that they have done. None stands for every rank.
        """
        self._advance()
        for key, count in counts.items():
            if track := self._tracks.get(key):
                has_all = ranks is None or len(track.latest.keys() & ranks) == track.size
                if track.doubt or track.compared < (
                    min(count, track.reached) if has_all else count
                ):
                    return False
        return True

    def wanted(self, *, is_last: bool = False) -> Wanted:
        """The next question. If it `is_last`, call sites do not wait for their turn."""
        self._advance()
        self._questions += 1
        self._noted.clear()
        if not self._sites and (is_last or self._questions >= self._sites_due):
            self._begin_reading_sites()
        sites = (item for item in self._sites.items() if item[0] not in self._arguments)
        readings = itertools.chain[tuple[SeriesKey, Reading]](self._arguments.items(), sites)
        self._asked = dict(itertools.islice(readings, _MOST_READINGS))
        return Wanted(
            {key: track.reached for key, track in self._tracks.items() if track.is_behind},
            {key: reading.question(self._answers) for key, reading in self._asked.items()},
        )

    def observe(self, evidence: AllEvidence, *, has_ended: bool = False) -> Compared:
        """Takes the answers to the last question. Work that `has_ended` was not stuck."""
        answers = {rank: seen.digests for rank, seen in evidence.items() if seen.digests}
        fresh = set(self._noted)
        for rank, answer in answers.items():
            if rank not in self._answers or answer.marks != self._answers[rank].marks:
                self.note(rank, answer.marks)
        self._answers, self.is_moving = answers, bool(self._changed)
        through = [each for each in self._maybe_stuck if has_ended or self._has_got_through(each)]
        self._maybe_stuck = [each for each in self._maybe_stuck if each not in through]
        asked, self._asked, oddities = self._asked, {}, []
        for key, reading in asked.items():
            found = ((rank, answer.histories.get(key)) for rank, answer in answers.items())
            reading.read({rank: history for rank, history in found if history})
            if reading.is_done and (disagreement := self._end_reading(key, reading)):
                may_be_stuck = disagreement.is_in_kind and not has_ended
                (self._maybe_stuck if may_be_stuck else through).append(disagreement)
            if reading.oddity and self._is_news(reading.oddity):
                oddities.append(reading.oddity)
        if has_ended or self._questions % _SITES_EVERY == 0:
            self._leave_out_what_is_gone(fresh)
        self._advance()
        return Compared(next(iter(through), None), oddities)

    def _advance(self) -> None:
        changed, self._changed = self._changed, set()
        for key in changed:
            track = self._tracks[key]
            if track.advance() and track.doubt:
                self._arguments[key] = ArgumentReading(track.doubt)
            if track.has_parted and not is_transfer(key):
                self._parted[key] = None

    def _begin_reading_sites(self) -> None:
        for key in list(itertools.islice(self._parted, _MOST_READINGS)):
            del self._parted[key]
            if (track := self._tracks[key]).has_parted:
                first, sides = track.take_parting()
                self._sites[key] = SiteReading(first, track.compared, sides)
                self._sites_due = self._questions + _SITES_EVERY

    def _end_reading(self, key: SeriesKey, reading: Reading) -> Disagreement | None:
        """A series keeps the doubt that was proven, and so is compared no further."""
        track = self._tracks[key]
        if not isinstance(reading, ArgumentReading):
            del self._sites[key]
            track.compares_sites = reading.oddity is None
            return None
        del self._arguments[key]
        if (disagreement := reading.disagreement) is None:
            track.doubt = None
            self._changed.add(key)
        return disagreement

    def _is_news(self, oddity: Oddity) -> bool:
        is_news = oddity.topic not in self._told and len(self._told) < _MOST_ODDITIES
        if is_news:
            self._told.add(oddity.topic)
        return is_news

    def _has_got_through(self, found: Disagreement) -> bool:
        """On a GPU no wait shows that, so there it takes the end of the work."""
        assert found.met
        answers = (self._answers[rank] for rank in found.met.entries if rank in self._answers)
        return found.met.used.blocking and not any(answer.is_waiting for answer in answers)

    def _leave_out_what_is_gone(self, fresh: set[SeriesKey]) -> None:
        """The `fresh` series have had marks since the question, which its answers may predate."""
        listed = {rank: {mark[0] for mark in each.marks} for rank, each in self._answers.items()}
        for key in self._tracks.keys() - fresh - self._arguments.keys() - self._sites.keys():
            track = self._tracks[key]
            for rank in [r for r in track.latest if r in listed and key not in listed[r]]:
                track.leave_out(rank)
                self._changed.add(key)
            if not track.latest:
                del self._tracks[key]
                self._parted.pop(key, None)
                self._changed.discard(key)
