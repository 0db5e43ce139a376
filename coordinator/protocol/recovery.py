"""Whether a group may go on after a call that ended in an error. Pure functions.

It may only if the call left nothing half done, which a later call would complete with its own data.
"""

from collections import Counter

from ..diagnosis import blame
from ..diagnosis.blame import HostNames, Stage
from ..diagnosis.evidence import CollectiveCount, Failed, Route, Verdict
from ..diagnosis.operations import ANY
from ..model.errors import FailureKind
from ..model.text import name_ranks
from .step_tracker import PendingStep

#: How long after the first rank the others may raise an error that is recoverable only if all do.
_AGREEMENT_LIMIT = 3.0


def half_done(step: PendingStep) -> bool:
    """For a call that every rank has ended."""
    if step.errors and is_unproven(step):
        return True
    if step.errors and (_collectives_differ(step) or _transfers_differ(step)):
        return True
    return any(_expected(step, rank) for rank in (*step.skipped, *step.exhausted))


def is_unproven(step: PendingStep) -> bool:
    return any(comm.unproven for comm in step.comms.values())


def disagree(step: PendingStep) -> bool:
    """Whether it is certain that not every rank raises one error before it communicates."""
    kinds = {(error.module, error.type) for error in step.errors.values()}
    communicated = any(comm.partners for comm in step.comms.values())
    return bool(step.values) or len(kinds) > 1 or communicated


def is_overdue(step: PendingStep, now: float) -> bool:
    """Whether the other ranks have had their time to raise its tentative error."""
    first = min(step.tentative.values(), default=now)
    return now - max(first, step.began) >= _AGREEMENT_LIMIT


def _collectives_differ(step: PendingStep) -> bool:
    counts: dict[str, dict[int, CollectiveCount]] = {}
    reporting = {rank for rank, comm in step.comms.items() if comm.collectives is not None}
    for rank in reporting:
        for key, count in (step.comms[rank].collectives or {}).items():
            counts.setdefault(key, {})[rank] = count
    for by_rank in counts.values():
        members = next((each.members for each in by_rank.values() if each.members), ())
        unaware = [
            CollectiveCount(0, 0) for rank in members if rank in reporting and rank not in by_rank
        ]
        totals, changes, _ = map(set, zip(*by_rank.values(), *unaware, strict=True))
        if len(changes if None in totals else totals) > 1:
            return True
    return False


def _transfers_differ(step: PendingStep) -> bool:
    """A program may keep a transfer open between calls, so only what this call did counts.

    It may have received an earlier call's message. It may not have sent more than it received:
    even into a receive that was open already, that is data for a later call to find.
    """
    reports = {r: each.balances for r, each in step.comms.items() if each.balances is not None}
    routes = {route for balances in reports.values() for route in balances}
    # A receive from anyone may have an outsider's message, so a call on some of the ranks looks at
    # those only where it has a transfer between two of its own.
    between_own = {
        (group, receiver)
        for balances in reports.values()
        for (group, sender, receiver), (_, change) in balances.items()
        if change and sender in reports
    }
    totals: Counter[Route] = Counter()
    changes: Counter[Route] = Counter()
    for balances in reports.values():
        for (group, sender, receiver), (total, change) in balances.items():
            if (group, ANY, receiver) in routes:
                route = group, ANY, receiver
                judged = step.is_for_all or (group, receiver) in between_own
            else:
                route, judged = (group, sender, receiver), sender in reports
            # An end outside the call has not reported. The end inside it judges that transfer.
            if judged and receiver in reports:
                totals[route] += total
                changes[route] += change
    return any(change > 0 or (change and totals[route]) for route, change in changes.items())


def _expected(step: PendingStep, absent: int) -> bool:
    """Whether a rank that went on began an operation with this one, which did not join it."""
    own = step.comms.get(absent)
    return any(
        comm.involves(absent) and not (own and own.involves(rank))
        for rank, comm in step.comms.items()
        if rank not in step.exhausted
    )


def unrecovered(step: PendingStep, stage: Stage, hosts: HostNames) -> Verdict:
    """The verdict when a call's errors were recoverable, but the ranks are no longer in step."""
    if not step.errors:
        summary = f"the stream ended on {name_ranks(step.exhausted)} while others communicated on"
        verdict = Verdict(FailureKind.MISMATCH, tuple(sorted(step.exhausted)), summary)
        return blame.place(verdict, stage, hosts)
    reports = {
        rank: Failed(rank, step.id, error._replace(lost_peer=False))
        for rank, error in step.errors.items()
    }
    verdict = blame.from_reports(reports, stage, hosts)
    why = "other ranks went on, and did not end it in step"
    if is_unproven(step):
        why = "the operation log does not show all that it did"
        if step.deferred:
            why = "nothing proves what its future left half done"
    return verdict._replace(details=(*verdict.details, f"the call could not be recovered: {why}"))
