"""What the state machine asks the coordinator's loop to do."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..diagnosis.evidence import RankError, Verdict
from ..diagnosis.report.inspection import Inspection
from ..model.status import EventKind
from .messages import Payload, ToHost


class Send(NamedTuple):
    hosts: tuple[int, ...]
    message: ToHost


class Emit(NamedTuple):
    kind: EventKind
    phase: str
    rank: int | None = None
    message: str = ""
    details: tuple[str, ...] = ()


class Resolve(NamedTuple):
    """Answers the request with this id. Unanswered requests end with the group."""

    request_id: int
    #: By rank: a call's serialized results.
    values: Mapping[int, Payload]
    errors: Mapping[int, RankError]
    #: The ranks whose generator has ended.
    exhausted: tuple[int, ...] = ()
    inspection: Inspection | None = None


class Parked(NamedTuple):
    """The start waits for `resume`."""


class Fail(NamedTuple):
    """The cause is known. At most once, and before anything is killed."""

    cause: Verdict


class Finish(NamedTuple):
    """The last command: every host has swept up, or is `broken`."""

    survivors: tuple[int, ...]
    broken: tuple[int, ...]


Command = Send | Emit | Resolve | Parked | Fail | Finish
Out = Callable[[Command], None]
