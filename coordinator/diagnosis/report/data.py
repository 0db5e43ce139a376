"""The evidence as JSON-ready data, in the report's format 1."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...model.errors import REPORT_FORMAT, FailureKind
from ...model.text import name_ranks
from .. import stacks
from ..evidence import AllEvidence, Collective, Evidence, RankView, Stack
from .text import STATES, describe_all

_OUR_FRAME = re.compile(
    r'(?m)^  File ".*/coordinator/(?:cli|rank|service|system)/.*\n(?:    .*\n)*'
)


def _stack_to_list(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stacks.visible(stack)]


def _collective_to_dict(entry: Collective, view: RankView) -> dict[str, Any]:
    communicator = view.communicators.get(entry.group)
    return {
        "group": communicator.label if communicator else None,
        "communicator": entry.group,
        "sequence": entry.sequence,
        "op": entry.op,
        "sizes": [list(size) for size in entry.sizes],
        "dtypes": list(entry.dtypes),
        "done": entry.done,
    }


def _rank_to_dict(seen: Evidence) -> dict[str, Any]:
    view = seen.view or RankView(None, (), {}, False, {}, ())
    error = view.unwinding
    return {
        "rank": seen.rank,
        "state": STATES.get(seen.state, seen.state),
        "answered": seen.view is not None,
        "cpu_seconds": seen.cpu_seconds,
        "memory": seen.memory,
        "waiting_in": stacks.waits_in(seen),
        "stack": _stack_to_list(seen.stack),
        "threads": {name: _stack_to_list(stack) for name, stack in view.threads.items()},
        "collectives": [_collective_to_dict(entry, view) for entry in view.collectives],
        "handling": error and f"{error.type}: {error.message}",
        "progress": seen.progress,
        "output": list(seen.output),
        "notes": list(seen.notes),
    }


def evidence_to_dict(evidence: AllEvidence) -> list[dict[str, Any]]:
    """JSON-ready data, one item for each rank, in order."""
    return [_rank_to_dict(evidence[rank]) for rank in sorted(evidence)]


def traceback_in(data: Mapping[str, Any]) -> str:
    """From a report as data: the culprit's traceback as Python prints it, less our own frames."""
    exception = data.get("exception")
    if not exception or data["kind"] != FailureKind.EXCEPTION:
        return ""
    return _OUR_FRAME.sub("", exception["traceback"])


@dataclass(frozen=True, repr=False)
class Inspection:
    """What every rank of a live group was doing at one moment."""

    _evidence: AllEvidence

    def __repr__(self) -> str:
        return f"<Inspection of {name_ranks(self._evidence)}>"

    def __str__(self) -> str:
        return describe_all(self._evidence)

    def to_dict(self) -> dict[str, Any]:
        """All of it as JSON-ready data."""
        evidence = evidence_to_dict(self._evidence)
        return {"format": REPORT_FORMAT, "text": str(self), "evidence": evidence}
