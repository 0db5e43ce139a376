"""Has the ranks compared while they work, and holds back the end of a step until they agree.

A rank's answer to a step carries its marks, and those nearly always settle the matter. Otherwise
the step's end waits for questions to the hosts, as do the ends that come after it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...diagnosis.agreement.comparison import MOST_QUESTIONS, Comparison
from ...diagnosis.agreement.desertion import DESERTION_TAIL, find_desertion
from ...diagnosis.evidence import AllEvidence, Verdict
from ...diagnosis.questions import Depth, sampling_interval
from ..commands import Emit
from ..inspections import Inspector, Round
from ..messages import LAST_ACTIONS, Action
from ..step_tracker import PendingStep, StepTracker

#: Takes the step whose end was held back, if any, and what makes the verdict from a full look.
_Found = Callable[[float, PendingStep | None, Callable[[AllEvidence], Verdict]], None]
#: One question finds how far the ranks have come, and the next has their digests there.
_ENOUGH = 2
_MOST_LOSSES = 4


@dataclass
class _HeldEnd:
    step: PendingStep | None
    then: Callable[[float], None]
    #: The questions that have been asked and answered since. None if it needs none.
    questions: int | None


class AgreementMonitor:
    def __init__(
        self,
        records: bool,
        steps: StepTracker,
        inspector: Inspector,
        found: _Found,
        phase: Callable[[], str],
    ) -> None:
        self._steps, self._inspector, self._members = steps, inspector, inspector.members
        self._found, self._phase = found, phase
        self.comparison = Comparison()
        size = len(self._members.everyone)
        self._compares, self._interval = records and size > 1, sampling_interval(size)
        self._next = 0.0
        self._held: deque[_HeldEnd] = deque()
        self._is_asking = self._has_found = self._has_told_of_desertion = False
        #: By rank: the number of its last lost wait, and how many looks have found a new one.
        self._lost: dict[int, int] = {}
        self._losses: Counter[int] = Counter()
        #: The count of steps at the last question, if the group was idle then.
        self._idle_after: int | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def tick(self, now: float) -> None:
        steps, comparison = self._steps, self.comparison
        oldest = steps.oldest()
        if (
            oldest
            and not oldest.is_call
            and (oldest.action == Action.SETUP or now - oldest.began < self._interval)
        ):
            return
        has_work = comparison.is_moving or comparison.has_more_to_read
        if self._compares and now >= self._next and (has_work or self._idle_after != steps.count):
            self._idle_after = None if steps.pending else steps.count
            self._ask(now)

    def after_check(
        self, now: float, step: PendingStep | None, then: Callable[[float], None]
    ) -> None:
        """Runs `then` once the ranks agree on `step`, and on the steps that ended before it."""
        is_settled = step is None or not self._compares or self._is_settled(step)
        if is_settled and not self._held:
            then(now)
            return
        self._held.append(_HeldEnd(step, then, None if is_settled else 0))
        self._ask(now)

    def _is_settled(self, step: PendingStep) -> bool:
        if step.action == Action.SCRIPT:  # It may have ended by exiting, and so without a word.
            return False
        ranks = None if step.is_for_all else step.ranks
        if step.counts and not self.comparison.is_settled(step.counts, ranks):
            return False
        return step.action != Action.LEAVE or not self.comparison.has_more_to_read

    def _ask(self, now: float) -> None:
        if self._is_asking or self._has_found:
            return
        self._is_asking, self._next = True, math.inf
        held = list(self._held)
        wanted = self.comparison.wanted(is_last=any(map(_is_last, held)))
        self._inspector.ask(now, Depth.DIGESTS, partial(self._answered, now, held), wanted=wanted)

    def _answered(self, asked: float, held: list[_HeldEnd], now: float, round: Round) -> None:
        """The `held` ends are those from before the question."""
        disagreement, oddities = self.comparison.observe(round.evidence, has_ended=bool(held))
        for each in oddities:
            self._inspector.out(Emit("notice", self._phase(), None, each.message, each.details))
        go_on = partial(self._go_on, asked, held)
        if disagreement:
            size = len(self._members.everyone)
            self._fail(now, lambda evidence: disagreement.verdict(evidence, size))
        elif round.left and (must_end := self._review_losses(round, held)) is not None:
            look = partial(self._look_for_deserters, must_end, go_on)
            self._inspector.ask(now, Depth.PROCFS, look, tail=DESERTION_TAIL)
        else:
            go_on(now)

    def _review_losses(self, round: Round, held: list[_HeldEnd]) -> bool | None:
        """None unless there is news of lost peers. Otherwise whether a desertion ends the job now.

        A rank that has caught its error may be saving its work, so it is left to finish. One whose
        operations fail again and again is going on without its peers.
        """
        answers = ((rank, seen.digests) for rank, seen in round.evidence.items())
        lost = {rank: answer.lost for rank, answer in answers if answer and answer.lost}
        new = [rank for rank, number in lost.items() if number != self._lost.get(rank)]
        self._lost = lost
        self._losses.update(new)
        is_last = any(map(_is_last, held))
        if not (new or (lost and is_last)):
            return None
        return is_last or max(self._losses.values()) >= _MOST_LOSSES

    def _look_for_deserters(
        self, must_end: bool, go_on: Callable[[float], None], now: float, round: Round
    ) -> None:
        verdict = find_desertion(round.evidence, round.left)
        if verdict and must_end:
            self._fail(now, lambda evidence: find_desertion(evidence, round.left) or verdict)
            return
        if verdict and not self._has_told_of_desertion:
            self._has_told_of_desertion = True
            message = f"the job will fail once its ranks have ended: {verdict.summary}"
            self._inspector.out(Emit("notice", self._phase(), None, message, verdict.details))
        go_on(now)

    def _fail(self, now: float, explain: Callable[[AllEvidence], Verdict]) -> None:
        """Whatever is held stays so, and ends with the group."""
        self._has_found = True
        self._found(now, next((each.step for each in self._held), None), explain)

    def _go_on(self, asked: float, held: list[_HeldEnd], now: float) -> None:
        for each in held:
            each.questions = None if each.questions is None else each.questions + 1
        while self._held and self._may_end(self._held[0]):
            self._held.popleft().then(now)
        self._is_asking, self._next = False, asked + self._interval
        if self._held or self.comparison.is_in_doubt:
            self._ask(now)

    def _may_end(self, end: _HeldEnd) -> bool:
        if end.questions is None or end.questions >= MOST_QUESTIONS:
            return True
        comparison = self.comparison
        is_open = comparison.has_more_to_read if _is_last(end) else comparison.is_in_doubt
        return not is_open and end.questions >= (_ENOUGH if comparison.is_behind else 1)


def _is_last(end: _HeldEnd) -> bool:
    return end.step is not None and end.step.action in LAST_ACTIONS
