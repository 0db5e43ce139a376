"""A signal stops the job. Its ranks are told at once, while we find out where each one was.

What they do from now on follows from the signal, so no error or exit of theirs is a cause.
"""

import math

from ...diagnosis import blame
from ...diagnosis.blame import Report, Stage
from ...diagnosis.evidence import Verdict
from ...diagnosis.hangs.explain import who_is_awaited
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.hangs.wording import describe
from ...diagnosis.questions import Depth
from ...diagnosis.report.text import describe_live_stacks, describe_notes
from ...model.errors import FailureKind
from ..inspections import Round
from ..step_tracker import PendingStep
from .live import LiveState

#: A scheduler that cancels a job reaches its nodes within this time of each other.
_CANCEL_SPREAD = 2.0
_BRIEF_WAIT = 0.5


def _all_pass_through(waits: Waits, ranks: set[int]) -> bool:
    """Whether each is in a wait, and some only just.

    Ranks that move are seen at different moments, and can then seem to wait for each other.
    """
    ages = [
        log.read_at - wait.operation.issued
        for rank in ranks
        if (wait := waits.of(rank)) and (log := waits.evidence[rank].log)
    ]
    return len(ages) == len(ranks) and min(ages) < _BRIEF_WAIT


class StoppingState(LiveState):
    def enter(self, now: float, stage: Stage, signal: int, eviction: Verdict | None) -> None:
        """With an `eviction`, that is the verdict unless the whole job turns out to be stopped."""
        group = self.group
        group.current, self._stage, self._eviction = self, stage, eviction
        self._unfinished = {rank for rank in group.members.everyone if group.steps.busy_with(rank)}
        self._round: Round | None = None
        self._decide_at = now + _CANCEL_SPREAD if eviction else now
        self._warn_ranks(signal)
        group.inspector.ask(now, Depth.FULL, self._examined)

    @property
    def wake_at(self) -> float:
        return min(self._decide_at if self._round else math.inf, self.group.inspector.wake_at)

    def stop(self, now: float, signal: int, eviction: Verdict | None = None) -> None:
        if eviction is None:
            self._eviction, self._decide_at = None, now

    def lost(self, now: float, host: int, why: str) -> None:
        del self.group.members.heard[host]  # A scheduler may kill a node without any grace.

    def tick(self, now: float) -> None:
        if self._round and now >= self._decide_at:
            verdict = self._eviction or self._where_ranks_were(self._round)
            cause = blame.place(verdict, self._stage, self.group.members.hosts)
            self._fail_group(now, cause._replace(evidence=self._round.evidence))

    def _examined(self, now: float, round: Round) -> None:
        self._round = round
        self.tick(now)

    def _where_ranks_were(self, round: Round) -> Verdict:
        evidence = round.evidence
        waits, unfinished = Waits(evidence), self._unfinished
        stacks = (*describe_live_stacks(waits, (), None), *describe_notes(evidence))
        is_held_up = unfinished and not _all_pass_through(waits, unfinished)
        where = who_is_awaited(waits, unfinished)[1] if is_held_up else describe(waits, evidence)
        return Verdict(FailureKind.ABORTED, (), where or "no host answered", stacks)

    def _report(self, now: float, report: Report) -> None:
        pass

    def _give_up_recovery(self, now: float, step: PendingStep) -> None:
        pass
