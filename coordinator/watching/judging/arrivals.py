"""Speaks of ranks that have not joined the watch, or have joined under a wrong number."""

from ...diagnosis import blame
from ...diagnosis.blame import Stage
from ...diagnosis.evidence import AllEvidence, Evidence, Verdict
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.hangs.wording import conjugate, describe
from ...model.errors import FailureKind
from ...model.text import name_ranks
from ..settings import VARIABLE
from .reporter import JobReporter
from .roster import RankRoster

_STAGE = Stage("process_group", "in init_process_group")
#: Ranks take their time to import torch, so a missing one is named this long after the last came.
_ARRIVAL = 20.0
#: A number is given twice for this long before that is reported, since restarts may overlap.
_MISNUMBERED = 3.0
_HOW_TO_WATCH = (
    f"A rank is watched only if it has {VARIABLE} and rank-coordinator, and if its host can "
    "reach the others at any TCP port."
)


def _has_met_all(seen: Evidence) -> bool:
    """gloo makes no group until all of its members have come."""
    return (
        any(used.backend == "gloo" for used in seen.log.communicators.values())
        if seen.log
        else False
    )


class ArrivalMonitor:
    def __init__(self, roster: RankRoster, reporter: JobReporter, *, sees_all_hosts: bool) -> None:
        self._roster, self._reporter = roster, reporter
        #: False until the job's store has answered, without which hosts can't find each other.
        self.sees_all_hosts = sees_all_hosts
        self._due = _ARRIVAL

    def are_awaited(self, evidence: AllEvidence) -> bool:
        """Whether ranks are missing that have not shown that they run unwatched."""
        return self._roster.expects_more and not any(map(_has_met_all, evidence.values()))

    def of_another_group(self, evidence: AllEvidence) -> set[int]:
        """The ranks that may still be in an earlier default group than the rest."""
        turns = {rank: self._roster.holders[rank].turn for rank in evidence}
        latest = max(turns.values(), default=0)
        if any(_has_met_all(evidence[rank]) for rank, turn in turns.items() if turn == latest):
            return set()
        return {rank for rank, turn in turns.items() if turn < latest}

    def verdict(self, evidence: AllEvidence) -> Verdict:
        """For a wait for the missing ranks that has run out."""
        return blame.place(self._never_arrived(evidence), _STAGE, self._roster.hosts, evidence)

    def misnumbering(self) -> Verdict | None:
        verdict = None if self._roster.is_complete else self._roster.misnumbering()
        return verdict and blame.place(verdict, _STAGE, self._roster.hosts)

    def check_numbers(self, now: float) -> None:
        if self._roster.is_complete or now - self._roster.last_arrival < _MISNUMBERED:
            return
        if verdict := self.misnumbering():
            self._reporter.report(verdict, is_fatal=True)
            self._reporter.end_job(())

    def check_missing(self, now: float, evidence: AllEvidence, *, is_waiting: bool) -> bool:
        """Speaks of missing ranks when that is due. Returns whether the others wait for them."""
        missing, reporter = self._roster.missing, self._reporter
        waited = now - self._roster.last_arrival
        if not missing or reporter.is_reported:
            return False
        if not (is_waiting and self.are_awaited(evidence)):
            if waited >= _ARRIVAL:
                fact = f"{conjugate(missing, 'is not watched')}, so a hang may name no culprit"
                reporter.say_once("unwatched", f"{fact}. {_HOW_TO_WATCH}")
            return False
        verdict = self._never_arrived(evidence)
        reporter.note = f"waiting for {name_ranks(verdict.ranks)}"
        # Hosts that can't meet would all say the same, so those of later ranks hold back.
        is_first = self.sees_all_hosts or min(self._roster.holders) <= 1
        if waited >= self._due * (1 if is_first else 3):
            self._due *= 2
            reporter.say(f"no progress for {waited:.0f} s; {verdict.summary}")
        return True

    def _never_arrived(self, evidence: AllEvidence) -> Verdict:
        culprits = self._roster.missing
        if not self.sees_all_hosts and 0 in culprits:
            culprits, what = [0], "rank 0, whose store does not answer"
        else:
            verb = "has" if len(culprits) == 1 else "have"
            what = f"{name_ranks(culprits)}, which {verb} not begun init_process_group"
        summary = f"waiting for {what}; {describe(Waits(evidence), evidence)}"
        return Verdict(FailureKind.TIMEOUT, tuple(culprits), summary, hints=(_HOW_TO_WATCH,))
