"""Speaks of ranks that have not joined the watch, or have joined under a wrong number."""

from ...diagnosis import blame
from ...diagnosis.blame import Stage
from ...diagnosis.evidence import AllEvidence, Verdict
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.hangs.wording import conjugate, describe
from ...model.errors import FailureKind
from ...model.text import name_ranks
from ..settings import VARIABLE
from .reporter import Reporter
from .roster import Roster

_STAGE = Stage("process_group", "in init_process_group")
#: Ranks take their time to import torch, so a missing one is named this long after the last came.
_ARRIVAL = 20.0
#: A number is given twice for this long before that is reported, since restarts may overlap.
_MISNUMBERED = 3.0
_HOW_TO_WATCH = (
    f"A rank is watched only if it has {VARIABLE} and rank-coordinator, and if its host can "
    "reach the others at any TCP port."
)


class ArrivalMonitor:
    def __init__(self, roster: Roster, reporter: Reporter, *, sees_all_hosts: bool) -> None:
        self._roster, self._reporter = roster, reporter
        #: False until the job's store has answered, without which hosts can't find each other.
        self.sees_all_hosts = sees_all_hosts
        self._due = _ARRIVAL

    def are_awaited(self, evidence: AllEvidence) -> bool:
        """Whether ranks are missing that have not shown that they run unwatched.

        gloo makes no group until all of its members have come.
        """
        logs = (seen.log for seen in evidence.values() if seen.log)
        backends = (used.backend for log in logs for used in log.communicators.values())
        return self._roster.expects_more and "gloo" not in backends

    def verdict(self, evidence: AllEvidence) -> Verdict:
        """For a wait for the missing ranks that has run out."""
        return blame.place(self._never_arrived(evidence), _STAGE, self._roster.hosts, evidence)

    def check_numbers(self, now: float) -> None:
        roster = self._roster
        is_suspect = roster.strays or not roster.is_complete
        if not is_suspect or now - roster.last_arrival < _MISNUMBERED:
            return
        if (verdict := roster.misnumbering()) is None:
            return
        if roster.is_complete:  # That process may be another job's, and this job be well.
            self._reporter.say_once("numbers", verdict.summary)
        else:
            self._reporter.report(blame.place(verdict, _STAGE, roster.hosts), is_fatal=True)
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
