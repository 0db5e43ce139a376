"""The short, bounded time between the first sign of failure and the kill.

The first report is often a victim's, and ranks that fail for one reason report moments apart. So
the window stays open: the weaker the best report, the longer. It ends early when no rank is left to
hear from, and runs a little longer while a silent rank is runnable but has not had the CPU.
Last, the logs are read: the rank that failed may only have noticed another's mistake.

The window only collects. `diagnosis/rules.py` picks the cause from what it has.
"""

import math
from collections.abc import Callable

from ..diagnosis import blame, rules
from ..diagnosis.blame import Report, Stage, Weight
from ..diagnosis.evidence import AllEvidence, Failed, Verdict
from ..diagnosis.hangs import post_mortem
from ..diagnosis.hangs.explain import explain
from ..diagnosis.questions import Depth
from ..model.spec import BUILT_IN_PHASES
from ..model.text import name_ranks
from . import recovery
from .inspections import Inspector, Round
from .step_tracker import PendingStep, StepTracker

_PATIENCE = {Weight.CAUSE: 0.015, Weight.STATUS: 0.06, Weight.ABORT: 0.5, Weight.VICTIM: 1.0}
_Fail = Callable[[float, Verdict], None]
_LONGEST = 1.5
#: After a mismatch, for members that are yet to come and may show which side is the smaller.
_LATECOMERS = 4.0
#: A rank that has run this long without failing is not failing for the same reason.
_CPU_TO_FAIL = 0.03


def _is_aside(report: Report) -> bool:
    """A peer was lost off the main thread, which may yet have a failure of its own to tell."""
    return isinstance(report, Failed) and report.step is None and report.error.lost_peer


class FailureWindow:
    def __init__(
        self, now: float, stage: Stage, steps: StepTracker, inspector: Inspector, fail: _Fail
    ) -> None:
        self.stage = stage
        self.wake_at = math.inf
        self._opened = now
        self._members, self._steps, self._inspector = inspector.members, steps, inspector
        self._conclude = fail
        self._reports: dict[int, Report] = {}
        self._stages: dict[int, Stage] = {}
        self._weight = Weight.VICTIM
        self._cpu: dict[int, float] = {}
        self._asking = False
        #: An exit that may be a victim's came during an inspection, and has not had its patience.
        self._outweighed = False
        #: Explains a full inspection, where the group is stuck rather than broken.
        self._explain_stuck: Callable[[AllEvidence], Verdict] | None = None
        self._unheard = {rank for rank in self._members.everyone if steps.busy_with(rank)}

    @property
    def has_only_victims(self) -> bool:
        """Whether all that is known so far is that ranks have lost a peer."""
        return self._explain_stuck is None and self._weight == Weight.VICTIM

    def stuck(self, now: float, explain_stuck: Callable[[AllEvidence], Verdict]) -> None:
        self._explain_stuck = explain_stuck
        self._ask(now, Depth.FULL, self._examined)

    def overdue(self, now: float, step: PendingStep, summary: str, setting: str) -> None:
        unfinished = frozenset(step.waiting)

        def explain_overdue(evidence: AllEvidence) -> Verdict:
            found = explain(evidence, unfinished, self.stage.phase, overdue=True)
            hint = f"If this is only slow, raise {setting}."
            facts = [f"{summary}; {name_ranks(unfinished)} had not finished"]
            if step.errors:
                raised = next(iter(step.errors.values())).type
                facts.append(f"{name_ranks(step.errors)} had raised {raised}, which is recoverable")
            return found._replace(details=(*facts, *found.details), hints=(*found.hints, hint))

        self.stuck(now, explain_overdue)

    def hear(self, now: float, report: Report, stage: Stage) -> None:
        # A rank's exit after its own report adds nothing, and a victim's must not outweigh it.
        earlier = self._reports.get(report.rank)
        if earlier is None or (_is_aside(earlier) and not _is_aside(report)):
            self._reports[report.rank], self._stages[report.rank] = report, stage
            if (weight := blame.weigh(report)) > self._weight:
                self._weight, self._outweighed = weight, self._asking and weight < Weight.CAUSE
                self._opened = now if self._outweighed else self._opened
        self.finished(now, report.rank)

    def finished(self, now: float, rank: int) -> None:
        spoke = rank in self._reports and not _is_aside(self._reports[rank])
        if spoke or not self._steps.busy_with(rank):
            self._unheard.discard(rank)
        if self._reports and not self._asking:
            # Even an idle rank may be the one that died, so whatever may be a victim waits.
            all_spoke = len(self._reports) + len(self._members.left) >= len(self._members.everyone)
            heard_all = not self._unheard and (all_spoke or self._weight == Weight.CAUSE)
            self.wake_at = now if heard_all else self._opened + _PATIENCE[self._weight]

    def tick(self, now: float) -> None:
        if now < self.wake_at:
            return
        if self._weight == Weight.VICTIM or any(
            map(post_mortem.is_size_abort, self._reports.values())
        ):
            self._ask(now, Depth.FULL, self._examined)
        elif self._unheard and now < self._opened + _LONGEST:
            # An exit may be a victim's whose culprit is still in a `finally`, as a look shows.
            depth = Depth.PROCFS if self._weight == Weight.CAUSE else Depth.LIGHT
            self._ask(now, depth, self._check_silent)
        elif self.stage.phase in BUILT_IN_PHASES[:-1]:
            self._conclude(now, rules.from_reports(self._collected()))
        else:
            self._ask(now, Depth.PROCFS, self._check_logs)

    def _ask(self, now: float, depth: Depth, then: Callable[[float, Round], None]) -> None:
        self._asking, self.wake_at = True, math.inf
        self._inspector.ask(now, depth, then)

    def _check_silent(self, now: float, round: Round) -> None:
        if round.silent and self._weight < Weight.CAUSE:
            self._ask(now, Depth.FULL, self._examined)  # The exits may be a lost host's victims.
            return
        self._asking = False
        for rank in self._unheard & round.evidence.keys():
            seen = round.evidence[rank]
            used = seen.cpu_seconds - self._cpu.setdefault(rank, seen.cpu_seconds)
            failure = seen.view and seen.view.failure
            unwinding = failure and not failure.lost_peer
            if unwinding or seen.state in "ZX" or (seen.state in "RD" and used < _CPU_TO_FAIL):
                self.wake_at = now + 0.005
                return
        self._unheard.clear()
        self.wake_at = now

    def _check_logs(self, now: float, round: Round) -> None:
        if self._collected(round).mismatch or post_mortem.odd_model(round.evidence, self._reports):
            self._ask(now, Depth.FULL, self._examined)
        else:
            self._conclude(now, rules.from_reports(self._collected(), round.evidence))

    def _examined(self, now: float, round: Round) -> None:
        failure = self._collected(round)
        patient_until = self._opened + _PATIENCE[self._weight]
        if failure.mismatch and failure.mismatch.provisional and now < self._opened + _LATECOMERS:
            self._asking, self.wake_at = False, now + 0.2
        elif self._outweighed and now < patient_until:
            self._asking, self.wake_at = False, patient_until
        else:
            self._conclude(now, rules.decide(failure))

    def _collected(self, round: Round | None = None) -> rules.FailureFacts:
        """All that is known now, with the evidence of `round`."""
        members, steps = self._members, self._steps
        silent = None
        if round and round.silent:
            silent = members.unreachable(min(round.silent), self.stage, "it did not answer")
        paused = [
            rules.PausedRanks(
                step.errors.keys(),
                step.errors.keys() - step.deferred,
                step.waiting if step.id in steps.running else (),
                recovery.unrecovered(step, self.stage, members.hosts),
            )
            for step in steps.pending.values()
            if step.errors
        ]
        return rules.FailureFacts(
            self.stage,
            members.hosts,
            self._reports,
            self._stages,
            evidence=round.evidence if round else {},
            idle={rank for rank in members.everyone if not steps.busy_with(rank)},
            unheard=self._unheard,
            left=tuple(members.left),
            left_earlier=round.left if round else (),
            paused=paused,
            silent_host=silent,
            explain_stuck=self._explain_stuck,
        )
