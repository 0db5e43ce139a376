"""The judge of one job: evidence and the time go in, findings come out.

It does no I/O, and knows nothing of who started the ranks or what they run. Left alone, it takes
them for one program that runs to its end. Whoever hands the ranks their work can say more.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .evidence import WHOLE_JOB, AllEvidence, Verdict
from .hangs.deadlock import DeadlockDetector
from .hangs.explain import describe_doubt, who_is_awaited
from .hangs.stragglers import Straggler, StragglerDetector, WaitSample
from .hangs.waits import Waits
from .reminders import FIRST, Reminders, UsualPauses, Work
from .report.text import describe_stacks

#: Ranks that have waited for this long, while nothing completed, are said to wait for somebody.
_HELD_UP = 0.5
#: A rank is announced again once it has not been a straggler for this long.
_QUIET = 300.0
_MOST_ANNOUNCED = 8


class Findings(NamedTuple):
    """What one look at the ranks has shown, in the light of the earlier ones."""

    waits: Waits
    #: Proof that some ranks can never go on.
    deadlock: Verdict | None = None
    #: The work that the deadlock is in, or else one in which ranks have waited past the limit.
    stuck: Work | None = None
    #: The work that the user should be reminded of, each with its seconds without progress.
    reminders: Sequence[tuple[Work, float]] = ()


class Judge:
    def __init__(
        self,
        grace: float,
        stall: float = math.inf,
        stage_of: Callable[[int], int] = lambda rank: 0,
        first_reminder: float = FIRST,
    ) -> None:
        """`grace` and `stall` are as `Timeouts.deadlock` and `Timeouts.stall`.

        `stage_of` gives a rank's pipeline stage. Stages do different work, so they aren't compared.
        """
        self._grace, self._stall, self._first_reminder = grace, stall, first_reminder
        self._straggler_detector = StragglerDetector(stage_of)
        self._last_named: dict[int, float] = {}
        #: Replaced and never changed, so that any thread may read it.
        self.stragglers: tuple[Straggler, ...] = ()
        self.forget_waits()

    def forget_waits(self) -> None:
        """Starts over, as after a pause in which no rank could go on."""
        self._detector = DeadlockDetector(self._grace)
        self._usual: UsualPauses = {}
        #: By the work's id, as is the time at which nobody was last seen to wait for its end.
        self._reminders: dict[int, Reminders] = {}
        self._unawaited_at: dict[int, float] = {}
        self._latest: tuple[float, Waits] | None = None

    def observe(
        self,
        now: float,
        evidence: AllEvidence,
        left: Collection[int] = (),
        work: Sequence[Work] | None = None,
        running: Mapping[int, int | None] | None = None,
    ) -> Findings:
        """Takes one look at every rank. Those in `left` had ended well before it began.

        `work` is all that is unfinished, the oldest first. `running` has the id of each rank's
        current work, and leaves out the ranks whose work changed during the look.
        """
        if work is None or running is None:
            running = {rank: None if rank in left else WHOLE_JOB for rank in evidence}
            work = [Work(WHOLE_JOB, "", tuple(evidence), evidence.keys() - left)]
        waits = waits_without(evidence, left)
        self._latest = now, waits
        timed = [each for each in work if each.is_timed]
        self._note_progress(now, timed, waits)
        current = set(running.values())
        expected = self._expected(now, [each for each in work if each.id in current])
        if deadlock := self._detector.observe(now, waits, running, expected, left):
            return Findings(waits, deadlock, self._work_of(now, deadlock, timed, waits))
        due = []
        for each in timed:
            reminders = self._reminders[each.id]
            if reminders.stalled_for(now, each) >= self._stall:
                return Findings(waits, stuck=each)
            if seconds := reminders.due(now):
                due.append((each, seconds))
        return Findings(waits, reminders=due)

    def standing(self, now: float) -> set[int]:
        """The ranks that have stood still for the whole grace."""
        return self._detector.standing(now)

    def holdups(self, work: Work) -> set[int]:
        """The ranks that `work` waited for at the last look. Empty while it makes progress."""
        if self._latest is None or work.id not in self._reminders:
            return set()
        looked_at, waits = self._latest
        if self._reminders[work.id].stalled_for(looked_at, work) < _HELD_UP:
            return set()
        return who_is_awaited(waits, work.unfinished)[0]

    def observe_totals(self, now: float, sample: WaitSample) -> list[Straggler]:
        """Takes every rank's waits so far, and returns the stragglers that are news."""
        self._straggler_detector.observe(sample)
        self.stragglers = found = self._straggler_detector.stragglers()
        new = [each for each in found if now - self._last_named.get(each.rank, -math.inf) > _QUIET]
        self._last_named |= {each.rank: now for each in found}
        return sorted(new, key=lambda each: -each.share)[:_MOST_ANNOUNCED]

    def clear_stragglers(self) -> None:
        """The ranks have nothing to do, so nobody holds them back."""
        self._straggler_detector.clear(each.rank for each in self.stragglers)
        self.stragglers = ()

    def _note_progress(self, now: float, timed: list[Work], waits: Waits) -> None:
        earlier, self._reminders = self._reminders, {}
        for each in timed:
            known = earlier.pop(each.id, None)
            self._reminders[each.id] = known or Reminders(self._usual, self._first_reminder)
            self._reminders[each.id].observe(now, each, waits)
        for ended in earlier.values():
            ended.learn()

    def _expected(self, now: float, work: list[Work]) -> dict[int, list[int]]:
        """By work, the ranks that get nothing else to do before it has ended."""
        earlier = self._unawaited_at
        self._unawaited_at = {
            each.id: earlier.get(each.id, -math.inf) if each.is_awaited else now for each in work
        }
        return {
            each.id: [rank for rank in each.ranks if rank not in each.excused]
            for each in work
            if now - self._unawaited_at[each.id] >= self._grace
        }

    def _work_of(self, now: float, deadlock: Verdict, timed: list[Work], waits: Waits) -> Work:
        """The work that the deadlock is in. An older one may be going on well on other ranks."""
        waiting = {rank for rank in self._detector.settled(now) if waits.of(rank)}
        culprits = set(deadlock.ranks)
        return min(
            timed,
            key=lambda each: (waiting.isdisjoint(each.unfinished), culprits.isdisjoint(each.ranks)),
        )


def waits_without(evidence: AllEvidence, left: Collection[int]) -> Waits:
    """Who waits for whom, given that the ranks which have `left` will do nothing more."""
    gone = {rank: evidence[rank].as_gone() for rank in left if rank in evidence}
    return Waits({**evidence, **gone})


def describe_holdup(waits: Waits, unfinished: Collection[int]) -> tuple[str, tuple[str, ...]]:
    """A reminder's line on who is awaited, and its details. They are best from a deep look."""
    awaited, line = who_is_awaited(waits, unfinished)
    return line, (*describe_doubt(waits), *describe_stacks(waits.evidence, awaited))
