"""Whether a group may go on after a call that ended in an error. Pure functions.

It may only if the call left nothing half done, which a later call would complete with its own data.
"""

from collections import Counter

from .evidence import ANY_SOURCE, Route
from .ledger import Job

#: How long after the first rank the others may raise an error that is recoverable only if all do.
_AGREEMENT_LIMIT = 3.0


def half_done(job: Job) -> bool:
    """For a call that every rank has ended."""
    if job.errors and (_collectives_differ(job) or _transfers_differ(job)):
        return True
    return any(_expected(job, rank) for rank in (*job.skipped, *job.exhausted))


def disagree(job: Job) -> bool:
    """Whether it is certain that not every rank raises one error before it communicates."""
    kinds = {(error.module, error.type) for error in job.errors.values()}
    communicated = any(exchange.partners for exchange in job.exchanges.values())
    return bool(job.values) or len(kinds) > 1 or communicated


def is_overdue(job: Job, now: float) -> bool:
    """Whether the other ranks have had their time to raise its tentative error."""
    first = min(job.tentative.values(), default=now)
    return now - max(first, job.began) >= _AGREEMENT_LIMIT


def _collectives_differ(job: Job) -> bool:
    counts: dict[str, int] = {}
    return any(
        counts.setdefault(name, count) != count
        for exchange in job.exchanges.values()
        for name, count in (exchange.collectives or {}).items()
    )


def _transfers_differ(job: Job) -> bool:
    """A program may keep a transfer open between calls, so a call that changed nothing passes."""
    reports = {r: each.balances for r, each in job.exchanges.items() if each.balances is not None}
    routes = {route for balances in reports.values() for route in balances}
    totals: Counter[Route] = Counter()
    changes: Counter[Route] = Counter()
    for balances in reports.values():
        for (group, sender, receiver), (total, change) in balances.items():
            pooled = (group, ANY_SOURCE, receiver) in routes
            # An end outside the call has not reported. The end inside it judges that transfer.
            if receiver in reports and (job.is_for_all if pooled else sender in reports):
                route = group, ANY_SOURCE if pooled else sender, receiver
                totals[route] += total
                changes[route] += change
    return any(totals[route] and changes[route] for route in totals)


def _expected(job: Job, absent: int) -> bool:
    """Whether a rank that went on began an operation with this one, which did not join it."""
    own = job.exchanges.get(absent)
    return any(
        exchange.involves(absent) and not (own and own.involves(rank))
        for rank, exchange in job.exchanges.items()
        if rank not in job.exhausted
    )
