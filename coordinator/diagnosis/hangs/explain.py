"""Explains a step that does not end. Pure functions of the evidence.

Ranks that wait in a rendezvous or a collective are victims. The culprit is whoever is elsewhere.
"""

from collections.abc import Collection

from ...model.errors import FailureKind
from ...model.spec import BUILT_IN_PHASES
from ...model.text import name_ranks
from .. import stacks
from ..evidence import AllEvidence, Evidence, RankError, Verdict
from ..hints import culprit_hints, hints_for, transport_hints
from . import waits
from .deadlock import cycle_verdict
from .mismatch import find_mismatch
from .wording import contrast, describe, describe_handling, describe_needs


def all_waiting(evidence: AllEvidence, ranks: Collection[int]) -> bool:
    """Whether each of `ranks` is blocked in a collective, a transfer or a rendezvous."""
    ops = (stacks.waits_in(evidence[rank]) if rank in evidence else None for rank in ranks)
    return all(op not in {None, stacks.REPLY, *stacks.MAY_COMPUTE} for op in ops)


def _in_handlers(evidence: AllEvidence) -> set[int]:
    """Ranks with a peer message's handler that is not itself waiting for a reply."""
    return {
        rank
        for rank, seen in evidence.items()
        for name, stack in (seen.view.threads.items() if seen.view else ())
        if name.startswith("coordinator-") and stacks.blocked_in(stack) != stacks.REPLY
    }


def _sides(evidence: AllEvidence, unfinished: Collection[int]) -> tuple[set[int], set[int]]:
    """The ranks that hold the step up, and those of `unfinished` that wait."""
    ops = {rank: stacks.waits_in(seen) for rank, seen in evidence.items()}
    waiting = {rank for rank in unfinished if ops.get(rank)}
    needs = waits.needs(evidence)
    if elsewhere := {rank for rank in unfinished if rank in evidence} - waiting:
        # A rank that waits on another thread is a victim too, unless somebody waits for it.
        through = waits.needs_through_threads(evidence)
        wanted = waits.awaited({**needs, **through}, unfinished)
        absent = {r for r in wanted & evidence.keys() if not ops[r] and r not in through}
        if absent and (excused := (elsewhere & through.keys()) - wanted):
            return (elsewhere - excused) | absent, waiting | excused
        if elsewhere <= waits.deadlocked({**needs, **through}, (), ()):
            return set(), waiting | elsewhere
        return elsewhere, waiting
    # The holdup may have finished this step, and be idle or in a later one.
    awaited = waits.awaited(needs, waiting) & evidence.keys()
    holdups = {rank for rank in awaited if not ops[rank]}
    holdups = holdups or {rank for rank, seen in evidence.items() if stacks.is_halted(seen)}
    if not holdups and any(ops[rank] == stacks.REPLY for rank in waiting):
        holdups = _in_handlers(evidence)
    # A rank that waits for something else is as absent from a collective as one that works.
    astray = {r for r in awaited - needs.keys() if ops[r] not in stacks.COLLECTIVES}
    if not holdups and len(astray) <= len(waiting - astray):
        holdups = astray
    return holdups, waiting - holdups


def who_is_awaited(evidence: AllEvidence, unfinished: Collection[int]) -> str:
    """One line on a step that is slow."""
    holdups, waiting = _sides(evidence, unfinished)
    if holdups:
        return f"waiting for {name_ranks(holdups)}: {contrast(evidence, holdups, waiting)}"
    return describe(evidence, waiting) if waiting else f"waiting for {name_ranks(unfinished)}"


def _unwinding(evidence: AllEvidence, overdue: bool) -> dict[int, RankError]:
    """The ranks that have failed, but can't say so because their clean-up is slow or stuck.

    With no victim to show that something broke, a rank may just be retrying in an `except` block.
    Then only one that is stuck tearing down counts.
    """
    found = {}
    for rank, seen in sorted(evidence.items()):
        error = seen.view.unwinding if seen.view else None
        leaving = any(frame.function == "destroy_process_group" for frame in seen.stack)
        if error and not error.lost_peer and error.exit_code != 0 and (leaving or not overdue):
            found[rank] = error
    return found


def _on_transport(seen: Evidence, needs: tuple[waits.Need, ...]) -> bool:
    """Whether it is in an operation that, for all that is known, everyone else has entered."""
    op = stacks.waits_in(seen)
    if op in stacks.ON_HANDLES:
        return any(not need.absent for need in needs)
    entered = not any(need.absent for need in needs)
    return entered and op in stacks.COLLECTIVES | stacks.MAKING_A_GROUP


def _all_wait(evidence: AllEvidence, waiting: set[int], phase: str) -> Verdict:
    needs = {**waits.needs(evidence), **waits.needs_through_threads(evidence)}
    stuck = waits.deadlocked(needs, (), ())
    found = find_mismatch(evidence, evidence)
    if found := found or (cycle_verdict(evidence, needs, stuck) if stuck else None):
        return found._replace(kind=FailureKind.TIMEOUT)
    if slow := waits.slow_gpus(evidence):
        summary = f"the GPU of {name_ranks(slow)} has not reached the collective, as others have"
        details = [describe(evidence, waiting)]
        hints: tuple[str, ...] = ("A kernel that was launched before it has not ended.",)
        return Verdict(FailureKind.TIMEOUT, tuple(sorted(slow)), summary, tuple(details), hints)
    summary = describe(evidence, waiting)
    hints = culprit_hints(evidence, ())
    theirs = phase == "worker" or phase not in BUILT_IN_PHASES
    on_transport = all(_on_transport(evidence[rank], needs.get(rank, ())) for rank in waiting)
    # Not every wait is recorded (an irecv is not), and then any of the others may be its other end.
    others = evidence.keys() - waiting if waiting - needs.keys() else set()
    if theirs and (others or not on_transport):
        summary = f"no culprit is known: {contrast(evidence, waiting, others)}"
        details = describe_needs(evidence, {rank: needs.get(rank, ()) for rank in waiting})
        return Verdict(FailureKind.TIMEOUT, (), summary, tuple(details), hints)
    summary = f"no culprit: every rank entered and none left; {summary}"
    return Verdict(FailureKind.TIMEOUT, (), summary, hints=(*hints, *transport_hints(evidence)))


def explain(
    evidence: AllEvidence, unfinished: Collection[int], phase: str, *, overdue: bool = False
) -> Verdict:
    """Why `unfinished` have not ended their step.

    Either the step is `overdue`, or some ranks lost a peer and are left out of `evidence`.
    """
    if failed := _unwinding(evidence, overdue):
        error = next(iter(failed.values()))
        alike = tuple(rank for rank, theirs in failed.items() if theirs.type == error.type)
        summary = f"{name_ranks(alike)} raised {error.type}: {error.message}"
        return Verdict(FailureKind.EXCEPTION, alike, summary, (), hints_for(error), error)
    holdups, waiting = _sides(evidence, unfinished)
    if not holdups and not waiting:
        return Verdict(FailureKind.TIMEOUT, (), f"there is no evidence on {name_ranks(unfinished)}")
    # A silent rank inside a collective has a problem of its own, such as a thread with the GIL.
    silent = {rank for rank in waiting if evidence[rank].view is None}
    if not holdups and silent != waiting:
        holdups, waiting = silent, waiting - silent
    if not holdups:
        return _all_wait(evidence, waiting, phase)
    needs = {rank: found for rank, found in waits.needs(evidence).items() if rank in waiting}
    details = (*describe_needs(evidence, needs), *describe_handling(evidence, holdups))
    summary, hints = contrast(evidence, holdups, waiting), culprit_hints(evidence, holdups)
    return Verdict(FailureKind.TIMEOUT, tuple(sorted(holdups)), summary, details, hints)
