"""Finds the ranks that wait in a replayed CUDA graph, of whose collectives there is no record.

There are only counts of launches. A collective that some member has not launched is unfinished.
"""

from ..evidence import LAUNCHES, AllEvidence, Collective, Evidence, Wait
from ..stacks import WORK


def with_replays(evidence: AllEvidence) -> dict[int, Evidence]:
    """The same evidence, where each rank that is ahead of another and spins is seen to wait."""
    counts: dict[str, dict[int, int]] = {}
    for rank, seen in evidence.items():
        for key, each in seen.view.communicators.items() if seen.view else ():
            if key.endswith(LAUNCHES) and each.issued is not None:
                counts.setdefault(key, {})[rank] = each.issued
    found = dict(evidence)
    for key, launched in counts.items():
        first = min(launched.values()) + 1
        for rank in (rank for rank, count in launched.items() if count >= first):
            view = found[rank].view
            if view and view.may_wait_for_gpu and view.wait is None:
                entry = Collective(key, first, "a graph's collective", (), (), done=False)
                view = view._replace(wait=Wait(WORK), collectives=(*view.collectives, entry))
                found[rank] = found[rank]._replace(view=view)
    return found
