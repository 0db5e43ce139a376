"""What the caller can observe: events as they happen, and snapshots on request."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .errors import GroupError

State = Literal["starting", "ready", "draining", "closed", "failed"]
EventKind = Literal[
    "phase_started",
    "phase_finished",
    "progress",
    "waiting",
    "notice",
    "ready",
    "draining",
    "closed",
    "failed",
]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    #: Seconds since the epoch.
    time: float
    phase: str | None = None
    rank: int | None = None
    message: str = ""
    error: GroupError | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str | None = None
    pid: int | None = None
    progress: str | None = None
    device: str | None = None
    #: Bytes free on the device during the `device` phase.
    free_memory: int | None = None
    #: Seconds from the start of each phase until this rank ended it.
    timings: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    #: The group's id, as in its log records.
    group: str
    state: State
    phase: str
    error: GroupError | None
    ranks: tuple[RankStatus, ...]
    #: Every start-up phase, in order.
    phases: tuple[str, ...]
    #: Seconds that each finished phase took.
    timings: dict[str, float]
    #: The path behind `ctx.tp.all_reduce`, and why it is not the fast one.
    all_reduce: str | None = None
    all_reduce_reason: str | None = None
    #: Lines of the ranks' output that could not be written, or for which there was no room.
    dropped_lines: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The same as JSON-ready data."""
        return {
            **vars(self),
            "error": self.error and self.error.to_dict(),
            "ranks": [asdict(rank) for rank in self.ranks],
            "phases": list(self.phases),
            "timings": dict(self.timings),
        }
