"""What the state machine asks its driver to do."""

from collections.abc import Mapping
from typing import NamedTuple

from ..diagnosis.evidence import Evidence, RankError
from ..model.errors import FailureKind
from ..model.status import EventKind
from .messages import Payload, ToHost


class Cause(NamedTuple):
    """Why a group failed; the driver makes the `GroupError` from it."""

    kind: FailureKind
    phase: str
    ranks: tuple[int, ...]
    summary: str
    details: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    host: str | None = None
    #: Negative for a signal.
    status: int | None = None
    error: RankError | None = None
    victims: tuple[int, ...] = ()
    evidence: Mapping[int, Evidence] | None = None


class Send(NamedTuple):
    hosts: tuple[int, ...]
    message: ToHost


class Emit(NamedTuple):
    kind: EventKind
    phase: str
    rank: int | None = None
    message: str = ""


class Resolve(NamedTuple):
    """Answers the request with this ticket. Unanswered requests end with the group."""

    request_id: int
    #: By rank: sealed results for a call, evidence for an inspection.
    values: Mapping[int, Payload]
    errors: Mapping[int, RankError]
    #: The ranks whose generator has ended.
    exhausted: tuple[int, ...] = ()


class Fail(NamedTuple):
    """The cause is known. At most once, and before anything is killed."""

    cause: Cause


class Finish(NamedTuple):
    """The last command: every host has swept up, or is `broken`."""

    survivors: tuple[int, ...]
    broken: tuple[int, ...]


Command = Send | Emit | Resolve | Fail | Finish
