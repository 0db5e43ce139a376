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
    """Something that has happened in a group. `on_event` gets each one, in order.

    Attributes:
        kind: One of "phase_started", "phase_finished", "progress", "waiting", "notice",
            "straggler", "standby", "takeover", "replaced", "ready", "draining", "closed" and
            "failed". More may be added.
        time: Seconds since the epoch.
        phase: The phase that the group was in, where that applies.
        rank: The rank that it is about, if there is one.
        message: One line for a person to read.
        error: The failure, for the kind "failed".
        details: Further lines, such as the stacks of the ranks that are awaited.
        group: The group's id.
        standby: Whether it comes from a supervisor's group other than the current one.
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
    """What is known of one rank. A field is None until it is known.

    Attributes:
        rank: Its number.
        host: The name of its host.
        pid: Its process id on that host.
        progress: Its last message from `ctx.progress`.
        device: Its device, such as "cuda:0".
        free_memory: The bytes that were free on that device during the `device` phase.
        timings: By phase, the seconds from the phase's beginning until this rank ended it.
        waited: The seconds that it has spent waiting for other ranks, as of the last half second.
            It stays 0 if operations are not recorded.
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
    """A snapshot of a group.

    Attributes:
        group: The group's id.
        state: "starting", "ready", "draining", "closed" or "failed".
        phase: The phase of the start that it is in; later "idle", "call", "drain" or "close".
        error: Its failure, if it has failed.
        ranks: What is known of each rank.
        phases: The names of the start's phases, in order.
        timings: The seconds that each finished phase took.
        all_reduce: The way that `ctx.tp.all_reduce` takes, such as "shared_memory" or "gloo".
        all_reduce_reason: Why that is not the fast path, if it is not.
        dropped_lines: The lines of the ranks' output that could not be written.
        stragglers: For each straggler, the share of the other ranks' time that it costs.
        parked: Whether it is a standby that waits ahead of `phase`.
        all_reduce_share: With `custom_all_reduce="always"`, the share of torch's all-reduces that
            took the fast path, as of the last half second.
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
