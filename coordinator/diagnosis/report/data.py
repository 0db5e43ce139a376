"""The evidence as JSON-ready data, in the report's format 1."""

import re
from collections.abc import Mapping
from typing import Any

from ...model.errors import FailureKind
from .. import stacks
from ..evidence import AllEvidence, Child, Evidence, RankView
from ..hangs.waits import Waits
from ..operations import ANY, COLLECTIVE, CREATION, Completion, Operation, OperationLog, Stack
from .text import STATES

_OUR_FRAME = re.compile(rf'(?m)^  File ".*{stacks.OUR_FILE}.*\n(?:    .*\n)*')
#: Of each rank, beside those that are unfinished.
_LAST_OPERATIONS = 16


def _stack_to_list(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stacks.visible(stack)]


def _operation_to_dict(entry: Operation, log: OperationLog) -> dict[str, Any]:
    used, series = log.communicator(entry), entry.series
    return {
        "group": used.label if used else None,
        "communicator": used.key if used else "other",
        "sequence": entry.sequence if used else 0,
        "op": entry.op,
        "sizes": [list(size) for size in entry.sizes],
        "dtypes": list(entry.dtypes),
        "reduction": entry.reduction or None,
        "done": entry.outcome in (Completion.DONE, Completion.QUEUED),
        "peer": series.peer if series and series.peer != ANY else None,
        "keys": list(entry.keys),
        "site": [frame._asdict() for frame in entry.site],
    }


def _is_collective(entry: Operation, log: OperationLog) -> bool:
    used, series = log.communicator(entry), entry.series
    return not (used and series) or (series.role == COLLECTIVE and used.backend != CREATION)


def _log_to_dict(log: OperationLog | None) -> dict[str, Any]:
    log = log or OperationLog({}, {})
    older, last = log.recent[:-_LAST_OPERATIONS], log.recent[-_LAST_OPERATIONS:]
    unfinished = [entry for entry in older if entry.outcome == Completion.PENDING]
    shown = [*unfinished[:_LAST_OPERATIONS], *last]
    return {
        "collectives": [_operation_to_dict(e, log) for e in shown if _is_collective(e, log)],
        "transfers": [
            _operation_to_dict(e, log) for e in shown if e.series and e.series.role != COLLECTIVE
        ],
        "waits": [_operation_to_dict(e, log) for e in (*log.waits, *log.other_waits)],
    }


def _child_to_dict(child: Child) -> dict[str, Any]:
    state = STATES.get(child.state, child.state)
    return child._asdict() | {"state": state, "stack": _stack_to_list(child.stack)}


def _rank_to_dict(seen: Evidence, waits: Waits) -> dict[str, Any]:
    view = seen.view or RankView(None, (), {}, False)
    error = view.unwinding
    return {
        "rank": seen.rank,
        "state": STATES.get(seen.state, seen.state),
        "answered": seen.view is not None,
        "cpu_seconds": seen.cpu_seconds,
        "memory": seen.memory,
        "waiting_in": waits.name(seen.rank),
        "stack": _stack_to_list(seen.stack),
        "threads": {name: _stack_to_list(stack) for name, stack in view.threads.items()},
        **_log_to_dict(seen.log),
        "children": [_child_to_dict(child) for child in seen.children],
        "handling": error and f"{error.type}: {error.message}",
        "progress": seen.progress,
        "output": list(seen.output),
        "notes": list(seen.notes),
    }


def evidence_to_dict(evidence: AllEvidence) -> list[dict[str, Any]]:
    """JSON-ready data, one item for each rank, in order."""
    waits = Waits(evidence)
    return [_rank_to_dict(evidence[rank], waits) for rank in sorted(evidence)]


def traceback_in(data: Mapping[str, Any]) -> str:
    """From a report as data: the culprit's traceback as Python prints it, less our own frames."""
    exception = data.get("exception")
    if not exception or data["kind"] != FailureKind.EXCEPTION:
        return ""
    return _OUR_FRAME.sub("", exception["traceback"])
