"""The rules that pick the cause of a failure. `RULES` has their order: the first that applies wins.

Each is a pure function of the facts, and returns a verdict or None. The logs come first, since the
rank that failed may only have noticed another's mistake. The ranks' own reports come next, and last
what can be made of ranks that say no more than that they have lost a peer.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..model.errors import FailureKind
from ..model.spec import BUILT_IN_PHASES
from . import blame
from .blame import HostNames, Report, Stage, Weight
from .evidence import AllEvidence, Failed, Verdict
from .hangs import post_mortem
from .hangs.explain import explain
from .hangs.mismatch import Mismatch
from .hangs.waits import Waits


class PausedRanks(NamedTuple):
    """Ranks that have raised an error which the group may yet outlive, and wait to be told."""

    ranks: Collection[int]
    #: Those of them that do nothing else meanwhile.
    standing: Collection[int]
    #: The ranks that have not ended the same work. Empty until all of them have begun it.
    unfinished: Collection[int]
    #: What to say if the group can't outlive it.
    verdict: Verdict


@dataclass(frozen=True)
class FailureFacts:
    """All that is known of a group that has failed."""

    stage: Stage
    hosts: HostNames
    #: What the ranks have raised or exited with, in order of arrival, and where each one then was.
    reports: Mapping[int, Report] = field(default_factory=dict)
    stages: Mapping[int, Stage] = field(default_factory=dict)
    evidence: AllEvidence = field(default_factory=dict)
    #: The ranks that have nothing to do, and those at work whose main thread has reported nothing.
    idle: Collection[int] = ()
    unheard: Collection[int] = ()
    #: The ranks that have ended well, in order, and those that had before the evidence was taken.
    left: Sequence[int] = ()
    left_earlier: Collection[int] = ()
    paused: Sequence[PausedRanks] = ()
    #: What to say of a host that did not answer, if there is one.
    silent_host: Verdict | None = None
    #: Explains the evidence, if the group was found to be stuck before any rank reported.
    explain_stuck: Callable[[AllEvidence], Verdict] | None = None

    @cached_property
    def weight(self) -> Weight:
        """That of the strongest report."""
        return max(map(blame.weigh, self.reports.values()), default=Weight.VICTIM)

    @cached_property
    def mismatch(self) -> Mismatch | None:
        """A collective that was entered differently, just before a rank failed."""
        return post_mortem.mismatch_before(self.evidence, self.reports, self.idle)

    @cached_property
    def holdup(self) -> Verdict | None:
        """Whom the ranks that have lost a peer were waiting for, by those that are still there."""
        quiet = {
            rank
            for rank in self.evidence
            if (rank not in self.reports or rank in self.unheard) and rank not in self.left
        }
        if not quiet:
            return None
        # The others' logs show who is absent; they themselves are neither at work nor waiting.
        evidence = {rank: seen for rank, seen in self.evidence.items() if rank in quiet}
        evidence |= {r: seen.as_gone() for r, seen in self.evidence.items() if r not in quiet}
        return explain(evidence, self.unheard or quiet, self.stage.phase, failed=self.reports)


Rule = Callable[[FailureFacts], Verdict | None]


def collective_entered_differently(facts: FailureFacts) -> Verdict | None:
    """A mismatch is the cause, unless its culprit has a failure of its own, which says more."""
    if (mismatch := facts.mismatch) is None:
        return None
    suspects = set(mismatch.verdict.ranks or mismatch.entries)
    if facts.weight > Weight.ABORT and suspects.issuperset(from_reports(facts).ranks):
        return None
    return mismatch.verdict


def too_much_data_received(facts: FailureFacts) -> Verdict | None:
    """gloo aborts the rank that receives more than it expects, and that rank may be innocent."""
    if facts.mismatch or facts.weight > Weight.ABORT:
        return None
    return post_mortem.size_abort(facts.evidence, facts.reports)


def first_rank_has_another_model(facts: FailureFacts) -> Verdict | None:
    """DDP then raises on every rank but the culprit."""
    return None if facts.mismatch else post_mortem.odd_model(facts.evidence, facts.reports)


def host_fell_silent_before_exits(facts: FailureFacts) -> Verdict | None:
    """Ranks that abort or exit with a status may be the victims of a host that is lost."""
    return facts.silent_host if Weight.VICTIM < facts.weight < Weight.CAUSE else None


def rank_failed_by_itself(facts: FailureFacts) -> Verdict | None:
    """A rank has reported more than a lost peer."""
    return from_reports(facts) if facts.weight > Weight.VICTIM else None


def others_wait_for_a_paused_rank(facts: FailureFacts) -> Verdict | None:
    """An error that might have been outlived is the cause only if others wait for its rank."""
    for paused in facts.paused:
        waits, unfinished = Waits(facts.evidence), set(paused.unfinished)
        is_needed = not waits.awaited(unfinished).isdisjoint(paused.ranks)
        if unfinished and (is_needed or waits.all_waiting(unfinished - facts.reports.keys())):
            return paused.verdict
    return None


def host_fell_silent(facts: FailureFacts) -> Verdict | None:
    """A host that does not answer explains any wait, and any lost peer."""
    return facts.silent_host


def users_own_store_was_lost(facts: FailureFacts) -> Verdict | None:
    """Nobody has died or left, and the group's store lives, or its host would have said so."""
    reports = facts.reports
    if not reports or facts.left or facts.stage.phase in BUILT_IN_PHASES[:-1]:
        return None
    if not all(isinstance(each, Failed) and each.error.lost_store for each in reports.values()):
        return None
    others = (seen.view for rank, seen in facts.evidence.items() if rank not in reports)
    return None if any(view and view.failure for view in others) else from_reports(facts)


def group_is_stuck(facts: FailureFacts) -> Verdict | None:
    """Nothing has broken, but a deadlock was proven or a limit has run out."""
    return facts.explain_stuck(facts.evidence) if facts.explain_stuck else None


def rank_raised_and_is_still_cleaning_up(facts: FailureFacts) -> Verdict | None:
    """Its clean-up has closed its connections, so its victims reported before it could."""
    return facts.holdup if facts.holdup and facts.holdup.error else None


def outsider_was_lost(facts: FailureFacts) -> Verdict | None:
    """The peer was in a group with processes that are not our ranks."""
    return None if facts.left else post_mortem.lost_outsider(facts.evidence, facts.reports)


def rank_waited_for_ranks_that_were_done(facts: FailureFacts) -> Verdict | None:
    """It lost its peers in an operation which they, being the larger side, never entered."""
    return post_mortem.lost_in_own_wait(facts.evidence, facts.reports, facts.left_earlier)


def peer_left_or_never_came(facts: FailureFacts) -> Verdict:
    """Always applies. Where the evidence names nobody, it says so."""
    return blame.from_victims(facts.reports, facts.holdup, next(iter(facts.left), None))


RULES: tuple[Rule, ...] = (
    collective_entered_differently,
    too_much_data_received,
    first_rank_has_another_model,
    host_fell_silent_before_exits,
    rank_failed_by_itself,
    others_wait_for_a_paused_rank,
    host_fell_silent,
    users_own_store_was_lost,
    group_is_stuck,
    rank_raised_and_is_still_cleaning_up,
    outsider_was_lost,
    rank_waited_for_ranks_that_were_done,
    peer_left_or_never_came,
)


def decide(facts: FailureFacts) -> Verdict:
    """The verdict of the first rule that applies, complete with its place and its victims."""
    verdict = next(filter(None, (rule(facts) for rule in RULES)))
    if not verdict.phase:
        verdict = _complete(facts, verdict)
    return verdict._replace(evidence=facts.evidence)


def from_reports(facts: FailureFacts, logs: AllEvidence | None = None) -> Verdict:
    """The verdict on the reports alone. `logs` add where a rank that has died was last seen."""
    first = blame.strongest(facts.reports)
    return blame.from_reports(facts.reports, facts.stages[first.rank], facts.hosts, logs)


def _complete(facts: FailureFacts, verdict: Verdict) -> Verdict:
    """Places a verdict. Where its culprit has an exception to show, that takes its place."""
    if verdict.kind == FailureKind.DEADLOCK and verdict.ranks:
        for paused in facts.paused:
            if verdict.ranks[0] in paused.standing:  # It has raised since the deadlock was proven.
                return paused.verdict
    if verdict.kind == FailureKind.EXCEPTION and verdict.error and verdict.ranks:
        unwinding = {rank: Failed(rank, None, verdict.error) for rank in verdict.ranks}
        return blame.from_reports({**facts.reports, **unwinding}, facts.stage, facts.hosts)
    lost = (rank for rank, each in facts.reports.items() if blame.weigh(each) == Weight.VICTIM)
    victims = tuple(sorted(set(lost) - set(verdict.ranks)))
    placed = blame.place(verdict, facts.stage, facts.hosts, facts.evidence, victims)
    return placed._replace(status=0) if verdict.kind == FailureKind.EXIT else placed
