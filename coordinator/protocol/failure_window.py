"""The short, bounded time between the first sign of failure and the kill.

The first report is often a victim's, and ranks that fail for one reason report moments apart. So
the window stays open: the weaker the best report, the longer. It ends early when no rank is left to
hear from, and runs a little longer while a silent rank is runnable but has not had the CPU.
Last, the logs are read: the rank that failed may only have noticed another's mistake.
"""

import math
from collections.abc import Callable

from ..diagnosis import blame
from ..diagnosis.blame import Cause, Report, Stage, Weight
from ..diagnosis.evidence import AllEvidence, Failed, Verdict
from ..diagnosis.hangs import post_mortem
from ..diagnosis.hangs.explain import explain
from ..diagnosis.hangs.mismatch import Mismatch
from ..diagnosis.hangs.waits import Waits
from ..model.errors import FailureKind
from ..model.spec import BUILT_IN_PHASES
from ..model.text import name_ranks
from . import recovery
from .inspections import Inspector, Round
from .members import Members
from .messages import Depth
from .step_tracker import PendingStep, StepTracker

_PATIENCE = {Weight.CAUSE: 0.015, Weight.STATUS: 0.06, Weight.ABORT: 0.5, Weight.VICTIM: 1.0}
_Fail = Callable[[float, Cause], None]
_LONGEST = 1.5
#: After a mismatch, for members that are yet to come and may show which side is the smaller.
_LATECOMERS = 4.0
#: A rank that has run this long without failing is not failing for the same reason.
_CPU_TO_FAIL = 0.03


def silent_host(members: Members, host: int, stage: Stage, why: str) -> Cause:
    name, ranks = members.host_names[host], members.host_ranks[host]
    node = f"node {members.nodes[host]}, " if host in members.nodes else ""
    summary = f"host {name} ({node}{name_ranks(ranks)}) became unreachable {stage.where}: {why}"
    hints = (
        "Check that the host and its agent are running, and the network in between.",
        "If it is a Kubernetes pod, look for OOMKilled in its status: when one process runs out of "
        "memory, the whole container is killed.",
    )
    return Cause(FailureKind.UNREACHABLE, stage.phase, ranks, summary, hints=hints, host=name)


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
        #: Makes the verdict from a full inspection, where the group is stuck rather than broken.
        self._judge: Callable[[Round], Verdict] | None = None
        self._unheard = {rank for rank in self._members.everyone if steps.busy_with(rank)}

    @property
    def has_only_victims(self) -> bool:
        """Whether all that is known so far is that ranks have lost a peer."""
        return self._judge is None and self._weight == Weight.VICTIM

    def stuck(self, now: float, judge: Callable[[Round], Verdict]) -> None:
        self._judge = judge
        self._ask(now, Depth.FULL, self._examined)

    def overdue(self, now: float, step: PendingStep, summary: str, setting: str) -> None:
        unfinished = frozenset(step.waiting)

        def judge(round: Round) -> Verdict:
            found = explain(round.evidence, unfinished, self.stage.phase, overdue=True)
            hint = f"If this is only slow, raise {setting}."
            facts = [f"{summary}; {name_ranks(unfinished)} had not finished"]
            if step.errors:
                raised = next(iter(step.errors.values())).type
                facts.append(f"{name_ranks(step.errors)} had raised {raised}, which is recoverable")
            return found._replace(details=(*facts, *found.details), hints=(*found.hints, hint))

        self.stuck(now, judge)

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
            # Even an idle rank may be the one that died, so victims wait for everyone.
            all_spoke = len(self._reports) + len(self._members.left) >= len(self._members.everyone)
            heard_all = not self._unheard and (all_spoke or self._weight > Weight.VICTIM)
            self.wake_at = now if heard_all else self._opened + _PATIENCE[self._weight]

    def tick(self, now: float) -> None:
        if now < self.wake_at:
            return
        if self._weight == Weight.VICTIM or self._size_abort():
            self._ask(now, Depth.FULL, self._examined)
        elif self._unheard and now < self._opened + _LONGEST:
            # An exit may be a victim's whose culprit is still in a `finally`, as a probe shows.
            depth = Depth.PROCFS if self._weight == Weight.CAUSE else Depth.PROBE
            self._ask(now, depth, self._check_silent)
        elif self.stage.phase in BUILT_IN_PHASES[:-1]:
            self._conclude(now, self._from_reports())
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

    def _size_abort(self) -> bool:
        return any(map(post_mortem.is_size_abort, self._reports.values()))

    def _mismatch(self, round: Round) -> Mismatch | None:
        idle = (rank for rank in self._members.everyone if not self._steps.busy_with(rank))
        return post_mortem.mismatch_before(round.evidence, self._reports, set(idle))

    def _check_logs(self, now: float, round: Round) -> None:
        if self._mismatch(round) or post_mortem.odd_model(round.evidence, self._reports):
            self._ask(now, Depth.FULL, self._examined)
            return
        self._conclude(now, self._from_reports(round.evidence))

    def _from_reports(self, logs: AllEvidence | None = None) -> Cause:
        first = max(self._reports.values(), key=blame.weigh)
        return blame.from_reports(
            self._reports, self._stages[first.rank], self._members.hosts, logs
        )

    def _examined(self, now: float, round: Round) -> None:
        mismatch = self._mismatch(round)
        if mismatch and mismatch.provisional and now < self._opened + _LATECOMERS:
            self._asking, self.wake_at = False, now + 0.2
        elif self._outweighed and now < (patient := self._opened + _PATIENCE[self._weight]):
            self._asking, self.wake_at = False, patient
        else:
            self._conclude(now, self._decide(round, mismatch)._replace(evidence=round.evidence))

    def _from_logs(self, round: Round, mismatch: Mismatch | None) -> Verdict | None:
        """A culprit's own exception says more than the mismatch that it led to."""
        if mismatch is None:
            evidence, reports = round.evidence, self._reports
            abort = self._weight <= Weight.ABORT and post_mortem.size_abort(evidence, reports)
            return abort or post_mortem.odd_model(evidence, reports)
        suspects = set(mismatch.verdict.ranks or mismatch.entries)
        own = self._weight > Weight.ABORT and suspects.issuperset(self._from_reports().ranks)
        return None if own else mismatch.verdict

    def _decide(self, round: Round, mismatch: Mismatch | None) -> Cause:
        verdict, hosts = self._from_logs(round, mismatch), self._members.hosts
        if verdict is None and self._weight > Weight.VICTIM:
            weak = self._weight < Weight.CAUSE
            return (self._silence(round) if weak else None) or self._from_reports()
        if verdict is None and (cause := self._unrecovered(round) or self._silence(round)):
            return cause
        if verdict is None and self._lost_own_store(round):
            return self._from_reports()
        verdict = verdict or (self._judge(round) if self._judge else self._from_victims(round))
        if verdict.kind == FailureKind.DEADLOCK and verdict.ranks:
            step = self._steps.paused.get(verdict.ranks[0])
            if step:  # The evidence has moved since the probe that proved this.
                return unrecovered(step, self.stage, self._members)
        if verdict.kind == FailureKind.EXCEPTION and verdict.error and verdict.ranks:
            unwinding = {rank: Failed(rank, None, verdict.error) for rank in verdict.ranks}
            return blame.from_reports({**self._reports, **unwinding}, self.stage, hosts)
        lost = (r for r, report in self._reports.items() if blame.weigh(report) == Weight.VICTIM)
        victims = tuple(sorted(set(lost) - set(verdict.ranks)))
        cause = blame.from_verdict(verdict, self.stage, hosts, round.evidence, victims)
        return cause._replace(status=0) if verdict.kind == FailureKind.EXIT else cause

    def _unrecovered(self, round: Round) -> Cause | None:
        """A rank that is paused after an error is the cause only if others wait for it."""
        for step in (step for step in self._steps.running.values() if step.errors):
            waits = Waits(round.evidence)
            needed = waits.awaited(step.waiting) & step.errors.keys()
            if needed or waits.all_waiting(step.waiting - self._reports.keys()):
                return unrecovered(step, self.stage, self._members)
        return None

    def _lost_own_store(self, round: Round) -> bool:
        """Nobody has died or left, and the group's store lives, or its agent would have said."""
        reports, ours = self._reports.values(), self.stage.phase in BUILT_IN_PHASES[:-1]
        stores = all(isinstance(each, Failed) and each.error.lost_store for each in reports)
        others = (seen for rank, seen in round.evidence.items() if rank not in self._reports)
        unwinding = any(seen.view and seen.view.failure for seen in others)
        return bool(reports) and stores and not (ours or self._members.left or unwinding)

    def _silence(self, round: Round) -> Cause | None:
        if not round.silent:
            return None
        return silent_host(self._members, min(round.silent), self.stage, "it did not answer")

    def _from_victims(self, round: Round) -> Verdict:
        quiet = {
            rank: evidence
            for rank, evidence in round.evidence.items()
            if (rank not in self._reports or rank in self._unheard)
            and rank not in self._members.left
        }
        evidence, reports, left = round.evidence, self._reports, self._members.left
        # The others' logs show who is absent; they themselves are neither at work nor waiting.
        gone = {
            r: seen._replace(state="X", view=None) for r, seen in evidence.items() if r not in quiet
        }
        unfinished, phase = self._unheard or set(quiet), self.stage.phase
        explained = explain(quiet | gone, unfinished, phase, failed=reports) if quiet else None
        if not (explained and explained.error):
            outsider = None if left else post_mortem.lost_outsider(evidence, reports)
            if found := outsider or post_mortem.lost_in_own_wait(evidence, reports, round.left):
                return found
        return blame.from_victims(reports, explained, next(iter(left), None))


def unrecovered(step: PendingStep, stage: Stage, members: Members) -> Cause:
    """The cause when a call's errors were recoverable, but the ranks are no longer in step."""
    if not step.errors:
        summary = f"the stream ended on {name_ranks(step.exhausted)} while others communicated on"
        verdict = Verdict(FailureKind.MISMATCH, tuple(sorted(step.exhausted)), summary)
        return blame.from_verdict(verdict, stage, members.hosts)
    reports = {
        rank: Failed(rank, step.id, error._replace(lost_peer=False))
        for rank, error in step.errors.items()
    }
    cause = blame.from_reports(reports, stage, members.hosts)
    why = "the call could not be recovered: other ranks went on, and did not end it in step"
    if recovery.is_unproven(step):
        why = "the call could not be recovered: the operation log does not show all that it did"
        if step.deferred:
            why = "the call could not be recovered: nothing proves what its future left half done"
    return cause._replace(details=(*cause.details, why))
