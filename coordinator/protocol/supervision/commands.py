"""What the supervisor's state machine asks for. Groups, calls and workers are known by number."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Promotion = Literal["start", "takeover", "replacement"]


class LaunchGroup(NamedTuple):
    group: int
    worker: int
    #: It is to take no calls until `Promote`.
    standby: bool
    parks: bool


class Promote(NamedTuple):
    """This group is now the current one, though it may still be starting."""

    group: int
    why: Promotion


class ResumeGroup(NamedTuple):
    """A parked group goes on with its start."""

    group: int


class StopGroup(NamedTuple):
    group: int
    #: The reason, if it is to be killed and not closed.
    abort: str | None = None
    #: Otherwise its workers are not closed: one that saves its state would overwrite real work.
    served: bool = False


class SendCall(NamedTuple):
    call: int
    group: int


class RefuseCall(NamedTuple):
    call: int
    why: Literal["failed", "overdue", "stopped"]
    #: The one whose failure it gets.
    group: int | None = None


class ReleaseKept(NamedTuple):
    """An ended group lets go of what it kept during its start, or of everything."""

    group: int
    everything: bool


class Replaced(NamedTuple):
    """Answers `replace`."""

    worker: int
    outcome: Literal["done", "failed", "stopped"]
    group: int | None = None


class Stopped(NamedTuple):
    """The last command but for refusals: every group has ended."""


SupervisorCommand = (
    LaunchGroup
    | Promote
    | ResumeGroup
    | StopGroup
    | SendCall
    | RefuseCall
    | ReleaseKept
    | Replaced
    | Stopped
)
SupervisorOut = Callable[[SupervisorCommand], None]
