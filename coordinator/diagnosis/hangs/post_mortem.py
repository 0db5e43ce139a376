"""What the logs show once ranks have raised or died. The one that failed may only have noticed."""

import re
import signal
from collections.abc import Collection, Mapping

from ...model.errors import FailureKind
from ...model.text import describe_exit, name_ranks, printable, shorten
from ..evidence import AllEvidence, Exited, Failed, Verdict
from ..operations import ANY, RECV, RENDEZVOUS, SEND, Operation, meeting
from .culprits import blame
from .deadlock import deadlock_verdict
from .mismatch import SAME_SIZE, Mismatch, find_collision, judge, mismatched, transfer_verdict
from .proof import never_end
from .sites import describe_site
from .waits import Waits
from .wording import name_operation

Reports = Mapping[int, Failed | Exited]
_SIZE_ABORT = re.compile(r"op\.preamble\.length <= op\.nbytes\.? *(?:(\d+) vs (\d+))?")
#: DDP compares each model with that of its group's first rank, and raises on the others.
_UNLIKE_THE_FIRST = re.compile(
    r"appears not to match (sizes|strides) of the same param in process 0"
)
#: An object's collective is two, and the first one's garbage may only show after the second.
_LAST_FEW = 3


def is_size_abort(report: Failed | Exited) -> bool:
    """Whether gloo ended this rank for receiving more bytes than it had room for."""
    if not isinstance(report, Exited) or report.status not in (-signal.SIGABRT, None):
        return False
    return any(map(_SIZE_ABORT.search, report.output))


def _outcome(reports: Reports) -> str:
    """What became of the first of them."""
    if aborts := [report for report in reports.values() if is_size_abort(report)]:
        assert isinstance(aborts[0], Exited)
        match = _SIZE_ABORT.search("\n".join(aborts[0].output))
        amounts = (
            f": a piece of {match[1]} bytes came where {match[2]} fit" if match and match[1] else ""
        )
        dead = name_ranks(report.rank for report in aborts)
        return f"gloo aborted {dead} (SIGABRT) on receiving too much{amounts}"
    first = next(iter(reports.values()))
    if isinstance(first, Exited):
        return f"then rank {first.rank} {describe_exit(first.status)}"
    return shorten(f"then rank {first.rank} raised {first.error.type}: {first.error.message}", 200)


def mismatch_before(
    evidence: AllEvidence, reports: Reports, ended: Collection[int]
) -> Mismatch | None:
    """A collective that was entered differently, and that a failed rank was in or had just left."""
    waits = Waits(evidence, reports)
    logs = waits.matcher.logs
    for met in mismatched(logs):
        entries = ((rank, met.entries.get(rank)) for rank in reports)
        if any(
            entry and (logs[rank].issued - entry.number < _LAST_FEW or is_size_abort(reports[rank]))
            for rank, entry in entries
        ):
            found = judge(waits, met, (), {*ended, *reports})
            details = (_outcome(reports), *found.verdict.details)
            return found._replace(verdict=found.verdict._replace(details=details))
    return None


def size_abort(evidence: AllEvidence, reports: Reports) -> Verdict | None:
    """Explains gloo's abort where no collective was entered differently."""
    if not (dead := [rank for rank, report in reports.items() if is_size_abort(report)]):
        return None
    sent = {
        meeting(rank, entry): (rank, entry)
        for rank, seen in evidence.items()
        for entry in (seen.log.recent if seen.log else ())
        if entry.series and entry.series.role == SEND
    }
    for rank in dead:
        log = evidence[rank].log if rank in evidence else None
        for entry in log.recent if log else ():
            source = sent.get(meeting(rank, entry)) if _is_receive(entry) else None
            if source and source[1].nbytes > entry.nbytes >= 0:
                found = transfer_verdict(*source, rank, entry, len(evidence))
                return found._replace(details=(_outcome(reports), *found.details), parting=None)
    summary = f"sizes differ between sender and receiver; {_outcome(reports)}"
    return Verdict(FailureKind.MISMATCH, (), summary, hints=(SAME_SIZE,))


def _is_receive(entry: Operation) -> bool:
    return entry.series is not None and entry.series.role == RECV and entry.series.peer != ANY


def odd_model(evidence: AllEvidence, reports: Reports) -> Verdict | None:
    """When most ranks find their model unlike the first rank's, that one is the smaller side."""
    unlike = {
        rank: report
        for rank, report in reports.items()
        if isinstance(report, Failed) and _UNLIKE_THE_FIRST.search(report.error.message)
    }
    log = evidence[min(unlike)].log if unlike and min(unlike) in evidence else None
    used = log.communicator(log.failed) if log and log.failed else None
    if not used or 2 * len(unlike) <= len(used.members):
        return None
    first = used.members[0]
    summary = f"rank {first} gives DistributedDataParallel another model than {name_ranks(unlike)}"
    return Verdict(FailureKind.MISMATCH, (first,), summary, (_outcome(unlike),))


def lost_outsider(evidence: AllEvidence, reports: Reports) -> Verdict | None:
    """For a rank that lost a peer on a connection which is not among our ranks' groups."""
    for rank, report in reports.items():
        log = evidence[rank].log if rank in evidence else None
        wait = log.failed if log else None
        if wait and wait.series is None and wait.op != RENDEZVOUS and not wait.keys:
            summary = (
                f"rank {rank} lost a peer outside the group, in {wait.op}; no rank is to blame"
            )
            said = _outcome({rank: report}).removeprefix("then ")
            error = report.error if isinstance(report, Failed) else None
            details = (*(f"at {line}" for line in describe_site(wait.site)), said)
            return Verdict(FailureKind.UNREACHABLE, (), summary, details, error=error)
    return None


def lost_in_own_wait(
    evidence: AllEvidence, reports: Reports, left: Collection[int]
) -> Verdict | None:
    """For ranks that lost a peer in an operation which the others, being done, never entered."""
    waits = Waits(evidence, reports)
    if collision := find_collision(waits, waits.blocked, hopeless=True):
        return collision._replace(details=(_outcome(reports),))
    views = ((rank, seen.view) for rank, seen in evidence.items() if rank not in reports)
    finished = {*left, *(rank for rank, view in views if view and view.exiting)}
    if not finished or not (
        stuck := never_end(waits, waits.blocked.keys() - finished, finished, ())
    ):
        return None
    found = blame(waits, stuck, finished)
    if found.tie or not finished.isdisjoint(found.ranks):
        return None
    verdict = deadlock_verdict(waits, stuck, finished, found)
    return verdict._replace(details=(_outcome(reports), *verdict.details))


def last_operation(evidence: AllEvidence, rank: int) -> list[str]:
    """Where a rank that has died was last seen."""
    log = evidence[rank].log if rank in evidence else None
    if not log or not (entry := next(reversed((*log.recent, *log.waits)), None)):
        return []
    what = name_operation(entry, log.communicator(entry))
    heading = (
        f"rank {rank}" + (" was waiting in " if log.waits else "'s last operation was ") + what
    )
    site = describe_site(entry.site)
    return [printable(heading), *(f"  {line}" for line in site)] if site else []
