"""Explains a step that does not end. Pure functions of the evidence.

Ranks that wait in a rendezvous or an operation are victims. The culprit is whoever is elsewhere.
"""

from collections.abc import Collection

from ...model.errors import FailureKind
from ...model.spec import BUILT_IN_PHASES
from ...model.text import name_ranks, printable
from .. import stacks
from ..evidence import AllEvidence, RankError, Verdict
from ..hints import culprit_hints, hints_for, transport_hints
from ..operations import STORE
from .culprits import blame
from .deadlock import deadlock_verdict
from .mismatch import find_collision, find_mismatch
from .proof import is_weak_doubt, may_act, never_end
from .waits import Waits
from .wording import (
    conjugate,
    contrast,
    describe,
    describe_children,
    describe_handling,
    describe_needs,
)

_NO_LOG = "Operations are not recorded, so nothing tells the ranks that wait from the others."


def _in_handlers(evidence: AllEvidence) -> set[int]:
    """Ranks with a peer message's handler that is not itself waiting for a reply."""
    return {
        rank
        for rank, seen in evidence.items()
        for name, stack in (seen.view.threads.items() if seen.view else ())
        if name.startswith("coordinator-") and stacks.own_wait(stack) != stacks.REPLY
    }


def _finished(waits: Waits) -> set[int]:
    return {
        rank
        for rank, seen in waits.evidence.items()
        if seen.is_gone or (seen.view and seen.view.is_idle and not waits.of(rank))
    }


def _sides(waits: Waits, unfinished: Collection[int]) -> tuple[set[int], set[int]]:
    """The ranks that hold the step up, and those of `unfinished` that wait."""
    evidence = waits.evidence
    waiting = {rank for rank in unfinished if waits.name(rank)}
    through = waits.through.keys() & set(unfinished)
    awaited = waits.awaited(waiting | through) & evidence.keys()
    absent = {rank for rank in awaited if not waits.name(rank) and rank not in waits.through}
    if elsewhere := {rank for rank in unfinished if rank in evidence} - waiting:
        # A rank that waits on another thread is a victim too, unless somebody waits for it.
        if absent and (excused := (elsewhere & through) - awaited):
            return (elsewhere - excused) | absent, waiting | excused
        if not absent and elsewhere <= through & awaited:
            return set(), waiting | elsewhere
        # Of several that are at work, those that somebody waits for are the ones that matter.
        return (absent | (elsewhere & awaited)) or elsewhere, waiting
    # The holdup may have finished this step, and be idle or in a later one.
    holdups = absent or {rank for rank, seen in evidence.items() if seen.is_halted}
    if not holdups and any(waits.name(rank) == stacks.REPLY for rank in waiting):
        holdups = _in_handlers(evidence)
    # A rank that waits for who knows what is as absent from a collective as one that works.
    astray = {r for r in awaited if not ((wait := waits.of(r)) and wait.need)}
    if not holdups and len(astray) <= len(waiting - astray):
        holdups = astray
    return holdups, waiting - holdups


def _is_unrecorded(evidence: AllEvidence, unfinished: Collection[int], phase: str) -> bool:
    known = [evidence[rank] for rank in unfinished if rank in evidence]
    blind = any(seen.view and not seen.log for seen in known)
    return blind and phase != "launch" and len(evidence) > 1


def who_is_awaited(waits: Waits, unfinished: Collection[int]) -> tuple[set[int], str]:
    """The holdups of a step that is slow, and one line on it."""
    holdups, waiting = _sides(waits, unfinished)
    if holdups:
        line = f"waiting for {name_ranks(holdups)}: {contrast(waits, holdups, waiting)}"
        return holdups, "; ".join([line, *describe_children(waits.evidence, holdups)])
    if found := _cycle(waits, waiting):
        awaited = found.ranks or waiting
        return set(awaited), f"waiting for {name_ranks(awaited)}: {found.summary}"
    return set(), describe(waits, waiting) if waiting else f"waiting for {name_ranks(unfinished)}"


def describe_doubt(waits: Waits) -> list[str]:
    """Why a wait that looks hopeless has not been called a deadlock."""
    evidence, finished = waits.evidence, _finished(waits)
    weak = {rank for rank, seen in evidence.items() if is_weak_doubt(seen)}
    helpers = {rank for rank, seen in evidence.items() if may_act(waits, rank) and not seen.is_gone}
    stuck = never_end(waits, evidence, finished, helpers - weak) if weak else set()
    if not stuck or never_end(waits, evidence, finished, helpers):
        return []
    rank = min(weak & waits.awaited(stuck) or weak)
    view = evidence[rank].view
    thread = next(iter(view.threads if view else ()), "")
    return [
        printable(
            "this is most likely a deadlock: only a thread that has never communicated, such as "
            f"rank {rank}'s {thread!r}, could still end it"
        )
    ]


def _unwinding(evidence: AllEvidence, overdue: bool) -> dict[int, RankError]:
    """The ranks that have failed, but can't say so because their clean-up is slow or stuck.

    With no victim to show that something broke, a caller further out may yet handle the error.
    Then only one that is stuck tearing down counts.
    """
    found = {}
    for rank, seen in sorted(evidence.items()):
        error = seen.view.failure if seen.view else None
        leaving = stacks.is_leaving(seen.stack)
        if error and not error.lost_peer and error.exit_code != 0 and (leaving or not overdue):
            found[rank] = error
    return found


def _cycle(waits: Waits, waiting: Collection[int]) -> Verdict | None:
    """Time is up, so what a thread or a limit might yet do no longer counts."""
    if mismatch := find_mismatch(waits, waiting):
        return mismatch.verdict
    if collision := find_collision(waits, waiting, hopeless=True):
        return collision
    found = blame(waits, stuck := [rank for rank in waiting if waits.of(rank)], ())
    return (
        deadlock_verdict(waits, stuck, (), found)
        if waits.awaited(found.core) & found.core
        else None
    )


def _on_transport(waits: Waits, rank: int) -> bool:
    """Whether it is in an operation that, for all that is known, everyone else has entered."""
    if not (wait := waits.of(rank)):
        return waits.name(rank) != stacks.REPLY
    series = wait.operation.series
    return bool(series and series.role != STORE and wait.need and not wait.need.awaited)


def _all_wait(waits: Waits, waiting: set[int], phase: str) -> Verdict:
    evidence = waits.evidence
    if found := _cycle(waits, waiting):
        return found._replace(kind=FailureKind.TIMEOUT)
    if slow := waits.slow_gpus():
        summary = f"the GPU of {name_ranks(slow)} has not reached the collective, as others have"
        details = [describe(waits, waiting)]
        hints: tuple[str, ...] = ("A kernel that was launched before it has not ended.",)
        return Verdict(FailureKind.TIMEOUT, tuple(sorted(slow)), summary, tuple(details), hints)
    hints = culprit_hints(evidence, ())
    theirs = phase == "worker" or phase not in BUILT_IN_PHASES
    if theirs and not all(_on_transport(waits, rank) for rank in waiting):
        summary = f"no culprit is known: {contrast(waits, waiting, evidence.keys() - waiting)}"
        return Verdict(
            FailureKind.TIMEOUT, (), summary, tuple(describe_needs(waits, waiting)), hints
        )
    summary = f"no culprit: every rank entered and none left; {describe(waits, waiting)}"
    backends = {wait.used.backend for wait in map(waits.of, waiting) if wait and wait.used}
    return Verdict(
        FailureKind.TIMEOUT, (), summary, (), (*hints, *transport_hints(evidence, backends))
    )


def _smaller_side(waits: Waits, holdups: set[int], waiting: set[int]) -> Verdict | None:
    """Ranks that have finished are no culprits if it is the few that wait who did too much."""
    if not holdups <= _finished(waits) or not (stuck := [r for r in waiting if waits.of(r)]):
        return None
    found = blame(waits, stuck, holdups)
    if found.tie or not holdups.isdisjoint(found.ranks):
        return None
    return deadlock_verdict(waits, stuck, holdups, found)._replace(
        kind=FailureKind.TIMEOUT, hints=()
    )


def explain(
    evidence: AllEvidence,
    unfinished: Collection[int],
    phase: str,
    *,
    overdue: bool = False,
    failed: Collection[int] = (),
) -> Verdict:
    """Why `unfinished` have not ended their step.

    Either the step is `overdue`, or the `failed` ranks have lost a peer. Those count as waiting.
    """
    if raised := _unwinding(evidence, overdue):
        error = next(iter(raised.values()))
        alike = tuple(rank for rank, theirs in raised.items() if theirs.type == error.type)
        summary = f"{name_ranks(alike)} raised {error.type}: {error.message}"
        return Verdict(FailureKind.EXCEPTION, alike, summary, (), hints_for(error), error)
    waits = Waits(evidence, failed)
    holdups, waiting = _sides(waits, {*unfinished, *waits.blocked.keys() & set(failed)})
    holdups -= {rank for rank in failed if rank in evidence and evidence[rank].is_gone}
    # Beside a rank that will never come, those that are merely late don't matter.
    destroyers = waits.gone_for_good(waiting) & holdups
    holdups = destroyers or holdups
    if not holdups and not waiting:
        return Verdict(FailureKind.TIMEOUT, (), f"there is no evidence on {name_ranks(unfinished)}")
    if _is_unrecorded(evidence, unfinished, phase):
        holdups = {rank for rank in holdups if evidence[rank].is_halted}
        if not holdups:
            summary = f"no culprit is known: {describe(waits, evidence)}"
            return Verdict(FailureKind.TIMEOUT, (), summary, hints=(_NO_LOG,))
    # A silent rank inside a collective has a problem of its own, such as a thread with the GIL.
    silent = {rank for rank in waiting if evidence[rank].view is None and rank not in failed}
    if not holdups and silent != waiting.difference(failed) and not _cycle(waits, waiting):
        holdups, waiting = silent, waiting - silent
    verdict = (
        _smaller_side(waits, holdups, waiting) if holdups else _all_wait(waits, waiting, phase)
    )
    if verdict is None:
        details = (*describe_needs(waits, waiting), *describe_handling(evidence, holdups))
        if destroyers:
            details += (conjugate(destroyers, "has destroyed that group"),)
        summary, hints = contrast(waits, holdups, waiting), culprit_hints(evidence, holdups)
        verdict = Verdict(FailureKind.TIMEOUT, tuple(sorted(holdups)), summary, details, hints)
    return verdict._replace(details=(*verdict.details, *describe_doubt(waits)))
