"""Finds a rank that has left while others waited for it, whatever they made of their errors."""

from collections.abc import Collection

from ...model.errors import FailureKind
from ...model.text import name_ranks, printable
from ..evidence import AllEvidence, Verdict
from ..hangs.culprits import blame
from ..hangs.deadlock import LATER_CALL, deadlock_verdict
from ..hangs.sites import describe_site
from ..hangs.waits import Waits
from ..hangs.wording import name_operation
from ..operations import COLLECTIVE, Completion, OperationLog

#: The entries of each log that the evidence should have.
DESERTION_TAIL = 256
_SWALLOWED = (
    "A rank that catches its error and ends well leaves the others without its part. Let the "
    "error end the script, or have all ranks agree to skip the work."
)


def _has_got_over(log: OperationLog, absent: Collection[int]) -> bool:
    """Whether the rank has worked with one of those since, or may have, as after a timeout."""
    assert log.lost
    later = [e for e in log.recent if e.number > log.lost.number and e.outcome == Completion.DONE]
    for entry in later:
        if entry.series and (used := log.communicator(entry)):
            partners = used.members if entry.series.role == COLLECTIVE else (entry.series.peer,)
            if any(rank in partners for rank in absent):
                return True
    return bool(later) and log.recent[0].number > log.lost.number


def find_desertion(evidence: AllEvidence, left: Collection[int]) -> Verdict | None:
    """The ranks that have `left` had ended well before the evidence was taken."""
    logs = {rank: seen.log for rank, seen in evidence.items() if seen.log}
    lost = {rank: log.lost for rank, log in logs.items() if log.lost and log.communicator(log.lost)}
    waits = Waits(
        {
            rank: seen._replace(log=logs[rank]._replace(failed=lost[rank]))
            if rank in lost
            else seen
            for rank, seen in evidence.items()
        },
        lost,
    )
    needs = {
        rank: need for rank in lost if (need := waits.blocked[rank].need) and not need.doubtful
    }
    gone = set(left) - lost.keys()
    # Where one rank of several would have done, none of them in particular was needed.
    needed = {r: n for r, n in needs.items() if (n.absent <= {*left, r} or not n.any_one)}
    needed = {r: n for r, n in needed.items() if not _has_got_over(logs[r], n.absent & gone)}
    deserters = set[int]().union(*(need.absent & gone for need in set(needed.values())))
    if not deserters:
        return None
    victims = sorted(rank for rank, need in needed.items() if not need.absent.isdisjoint(deserters))
    wait = waits.blocked[victims[0]]
    what = f"{name_ranks(victims)} lost a peer in {name_operation(wait.operation, wait.used)}"
    details = (printable(what), *(f"  {line}" for line in describe_site(wait.operation.site)))
    found = blame(waits, victims, deserters)
    if not found.tie and deserters.isdisjoint(found.ranks):  # It is the few that did too much.
        verdict = deadlock_verdict(waits, victims, deserters, found)
        hints = tuple(hint.removesuffix(LATER_CALL) for hint in verdict.hints)
        return verdict._replace(details=(*details, *verdict.details), hints=hints)
    summary = f"{name_ranks(deserters)} exited with status 0 while others still needed "
    summary += "it" if len(deserters) == 1 else "them"
    return Verdict(FailureKind.EXIT, tuple(sorted(deserters)), summary, details, (_SWALLOWED,))
