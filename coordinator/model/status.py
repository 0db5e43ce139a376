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
    "straggler",
    "standby",
    "takeover",
    "replaced",
    "ready",
    "draining",
    "closed",
    "failed",
]


@dataclass(frozen=True)
class Event:
    """What `on_event` gets: its `kind` (more may be added), and its `time` since the epoch.

    `phase`, `rank` and `message` are set where they apply, and `error` for the kind "failed".
    `details` has lines that go with a "waiting" message, such as the stacks of who is awaited.
    `group` is the id of the group, and `standby` says that it is not a supervisor's current one.
    """

    kind: EventKind
    time: float
    phase: str | None = None
    rank: int | None = None
    message: str = ""
    error: GroupError | None = None
    details: tuple[str, ...] = ()
    group: str | None = None
    standby: bool = False


@dataclass(frozen=True)
class RankStatus:
    """One `rank`: its `host`, `pid`, `device` and last `progress` message, each None until known.

    `free_memory` is the device's, in bytes, during the `device` phase. `timings` has the seconds
    from the start of each phase until this rank ended it. `waited` is the seconds that it has spent
    waiting for other ranks, as of the last half second.
    """

    rank: int
    host: str | None = None
    pid: int | None = None
    progress: str | None = None
    device: str | None = None
    free_memory: int | None = None
    timings: dict[str, float] = field(default_factory=dict)
    waited: float = 0.0


@dataclass(frozen=True)
class Status:
    """A snapshot: the `group`'s id, its `state`, its `phase`, its `error` if any, and its `ranks`.

    `phases` lists the start-up phases, and `timings` the seconds that each finished one took.
    `all_reduce` is the path behind `ctx.tp.all_reduce`, and `all_reduce_reason` why it is not the
    fast one. `dropped_lines` counts lines of the ranks' output that could not be written.
    `stragglers` has the share of the others' time that each straggler costs, by rank. A standby
    that is `parked` waits ahead of `phase`. With `custom_all_reduce="always"`, `all_reduce_share`
    is the share of torch's all-reduces that took the fast path, as of the last half second.
    """

    group: str
    state: State
    phase: str
    error: GroupError | None
    ranks: tuple[RankStatus, ...]
    phases: tuple[str, ...]
    timings: dict[str, float]
    all_reduce: str | None = None
    all_reduce_reason: str | None = None
    dropped_lines: int = 0
    stragglers: dict[int, float] = field(default_factory=dict)
    parked: bool = False
    all_reduce_share: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The same as JSON-ready data."""
        copies = {"phases": list(self.phases), "timings": dict(self.timings)}
        copies["stragglers"] = {str(rank): share for rank, share in self.stragglers.items()}
        error, ranks = self.error and self.error.to_dict(), list(map(asdict, self.ranks))
        return vars(self) | copies | {"error": error, "ranks": ranks}
