"""A start as a timeline, in the Chrome trace format that Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from ...model.errors import REPORT_FORMAT
from ...model.status import RankStatus, Status

_MICROSECONDS = 1e6
#: How wide an unfinished phase is drawn when nothing tells how long it ran.
_SLIVER = 0.001

TraceEvent = dict[str, Any]
_Span = tuple[str, float, float]


def label_event(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def slice_event(name: str, pid: int, tid: int, began: float, seconds: float) -> TraceEvent:
    # Both ends are rounded alike, or neighbours would overlap and Perfetto would drop one.
    start, end = round(began * _MICROSECONDS), round((began + seconds) * _MICROSECONDS)
    return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": end - start}


def _spans(status: Status) -> Iterator[_Span]:
    """The name, start and length of each phase that began."""
    began = 0.0
    for name in status.phases:
        if name not in status.timings:
            seen = (rank.timings.get(name, 0.0) for rank in status.ranks)
            yield name, began, max([_SLIVER, *seen])
            return
        yield name, began, status.timings[name]
        began += status.timings[name]


def _track(rank: RankStatus, pid: int, spans: list[_Span]) -> Iterator[TraceEvent]:
    tid = rank.rank + 1
    yield label_event("thread", pid, tid, f"rank {rank.rank}")
    for name, began, length in spans:
        if name in rank.timings:
            yield slice_event(name, pid, tid, began, min(rank.timings[name], length))
        else:
            yield slice_event(f"{name} (unfinished)", pid, tid, began, length)


def timeline(status: Status) -> dict[str, Any]:
    """One track for the group and one for each rank, by host. A gap is a wait for other ranks."""
    spans = list(_spans(status))
    group_tid = len(status.ranks) + 1
    events = [
        label_event("process", 1, group_tid, "group"),
        label_event("thread", 1, group_tid, "phases"),
    ]
    events += [slice_event(name, 1, group_tid, began, length) for name, began, length in spans]
    pids: dict[str | None, int] = {}
    for rank in status.ranks:
        if rank.host not in pids:
            pids[rank.host] = len(pids) + 2
            events.append(
                label_event("process", pids[rank.host], rank.rank + 1, rank.host or "no host")
            )
        events += _track(rank, pids[rank.host], spans)
    if status.error:
        end = round((spans[-1][1] + spans[-1][2]) * _MICROSECONDS) if spans else 0
        mark = {"ph": "i", "s": "g", "name": f"failed: {status.error.kind}", "ts": end}
        events.append({**mark, "pid": 1, "tid": group_tid, "args": {"error": str(status.error)}})
    other = {"format": REPORT_FORMAT, "group": status.group}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": other}
