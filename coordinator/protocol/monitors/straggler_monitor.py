"""Samples how long ranks wait while the group works, and says when a straggler appears."""

import math
from functools import partial

from ...diagnosis.hangs.stragglers import WaitSample
from ...diagnosis.judge import Judge
from ...diagnosis.questions import Depth, sampling_interval
from ...model.spec import GroupSpec
from ..commands import Emit
from ..inspections import Inspector, Round
from ..step_tracker import StepTracker

#: A group that has been idle for this long has no straggler.
_IDLE = 5.0


class StragglerMonitor:
    def __init__(
        self, judge: Judge, spec: GroupSpec, steps: StepTracker, inspector: Inspector
    ) -> None:
        self._steps, self._inspector, self._members = steps, inspector, inspector.members
        self._judge = judge
        size = len(self._members.everyone)
        self._interval = sampling_interval(size)
        counts = spec.record or spec.custom_all_reduce == "always"
        self._next = 0.0 if counts and size > 1 else math.inf
        #: The count of steps at the last sample, if the group was idle then.
        self._idle_after: int | None = None

    def tick(self, now: float) -> None:
        steps = self._steps
        if not steps.pending and now - steps.idle_since >= _IDLE:
            self._judge.clear_stragglers()
        if now >= self._next and self._idle_after != steps.count:
            self._next, self._idle_after = math.inf, None if steps.pending else steps.count
            self._inspector.ask(now, Depth.TOTALS, partial(self._sampled, now))

    def _sampled(self, asked: float, now: float, round: Round) -> None:
        self._next = asked + self._interval
        totals = {rank: seen.totals for rank, seen in round.evidence.items() if seen.totals}
        self._members.note(totals)
        # A rank that has left waits for nobody, and is not late.
        if len(totals) < len(self._members.everyone) or self._members.left:
            return
        sample = WaitSample(totals, self._steps.idle_seconds(now), self._steps.count)
        for each in self._judge.observe_totals(now, sample):
            self._inspector.out(Emit("straggler", "call", each.rank, each.describe()))
