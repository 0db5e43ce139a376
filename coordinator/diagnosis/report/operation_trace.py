"""The ranks' recent operations as a timeline, in the Chrome trace format that Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from ...model.errors import REPORT_FORMAT
from .. import stacks
from ..evidence import AllEvidence
from ..hangs.needs import needs_all
from ..hangs.wording import name_operation, tensors
from ..operations import Completion, Operation, OperationLog, meeting
from .activity import Activity
from .timeline import TraceEvent, label_event, slice_event

_Logs = Mapping[int, OperationLog]


def _endings(logs: _Logs) -> dict[object, float]:
    """When each collective ended that all its members leave together."""
    return {
        meeting(rank, entry): entry.completed
        for rank, log in logs.items()
        for entry in log.recent
        if entry.series and entry.outcome == Completion.DONE and needs_all(entry)
    }


def _offsets(by_host: Mapping[int, _Logs]) -> dict[int, float]:
    """What to add to each host's clock, so that shared collectives end together.

    A host that shares none with an earlier one is placed by the moment at which it was read.
    """
    offsets: dict[int, float] = {}
    placed: dict[object, float] = {}
    for host, logs in by_host.items():
        endings = _endings(logs)
        gaps = [placed[key] - endings[key] for key in endings.keys() & placed.keys()]
        offsets[host] = median(gaps) if gaps else -min(log.read_at for log in logs.values())
        placed = {key: at + offsets[host] for key, at in endings.items()} | placed
    return offsets


def _entries(log: OperationLog) -> list[Operation]:
    """With the waits that are no entry of the ring, or have left it."""
    listed = {entry.number for entry in log.recent}
    waits = (wait for wait in (*log.waits, *log.other_waits) if wait.number not in listed)
    return sorted((*log.recent, *waits), key=lambda entry: entry.issued)


def _slices(log: OperationLog, offset: float) -> Iterator[tuple[int, TraceEvent]]:
    """Each with its lane: operations that overlap can't share a track."""
    free_at: list[float] = []
    for entry in _entries(log):
        pending = entry.outcome == Completion.PENDING
        end = max(log.read_at if pending else entry.completed, entry.issued)
        lane = next((i for i, at in enumerate(free_at) if at <= entry.issued), len(free_at))
        free_at[lane : lane + 1] = [end]
        name = f"{entry.op} (unfinished)" if pending else entry.op
        details = {
            "operation": name_operation(entry, log.communicator(entry)),
            "tensors": tensors(entry),
            "site": stacks.place(entry.site) if entry.site else "",
            "outcome": Completion(entry.outcome).name.lower(),
        }
        event = slice_event(name, 0, 0, entry.issued + offset, end - entry.issued)
        yield lane, event | {"args": details}


def operation_trace(evidence: AllEvidence, activity: Activity) -> dict[str, Any]:
    """A track for each rank, by host."""
    by_host: dict[int, dict[int, OperationLog]] = defaultdict(dict)
    for rank, seen in sorted(evidence.items()):
        if seen.log:
            by_host[activity.agents.get(rank, 0)][rank] = seen.log
    offsets, events = _offsets(by_host), []
    start = min(
        (
            entry.issued + offsets[host]
            for host, logs in by_host.items()
            for log in logs.values()
            for entry in _entries(log)[:1]
        ),
        default=0.0,
    )
    first_tid = len(by_host) + 1
    for pid, (host, logs) in enumerate(by_host.items(), 1):
        events.append(label_event("process", pid, first_tid, activity.hosts[min(logs)]))
        for rank, log in logs.items():
            slices = list(_slices(log, offsets[host] - start))
            lanes = 1 + max((lane for lane, _ in slices), default=0)
            for lane in range(lanes):
                name = f"rank {rank}, overlapping" if lane else f"rank {rank}"
                events.append(label_event("thread", pid, first_tid + lane, name))
            events += [event | {"pid": pid, "tid": first_tid + lane} for lane, event in slices]
            first_tid += lanes
    other = {"format": REPORT_FORMAT, "group": activity.group}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": other}
