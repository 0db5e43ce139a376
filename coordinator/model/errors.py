"""The errors that callers see, and those by which ranks classify a failure."""

import copy
import enum
from collections.abc import Mapping, Sequence
from typing import Any

REPORT_FORMAT = 1


class FailureKind(enum.StrEnum):
    """How a group failed. A rank raised (`EXCEPTION`) or died (`EXIT`); a limit ran out
    (`TIMEOUT`); a wait can never end (`DEADLOCK`); ranks disagree (`MISMATCH`); a host can't be
    reached (`UNREACHABLE`); there is no room (`PLACEMENT`); or the caller ended it (`ABORTED`).
    """

    EXCEPTION = "exception"
    EXIT = "exit"
    TIMEOUT = "timeout"
    DEADLOCK = "deadlock"
    MISMATCH = "mismatch"
    UNREACHABLE = "unreachable"
    PLACEMENT = "placement"
    ABORTED = "aborted"


class CoordinatorError(Exception):
    """The base of every error that this package raises."""


class SpecError(CoordinatorError, ValueError):
    """A mistake of the caller's, found before any process starts."""


class CallError(CoordinatorError):
    """A call failed and the group lives. `errors` has each failing rank's exception."""

    def __init__(self, message: str, errors: Mapping[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.errors = dict(errors or {})


class GroupError(CoordinatorError):
    """The group has failed, and its ranks have been ended. `str()` gives the whole report.

    Its `__cause__` is the rank's own exception, or a stand-in if that can't be rebuilt here.

    Attributes:
        summary: The cause, which is the report's first line.
        kind: How the group failed.
        phase: When it did: in a phase of the start, or in "call", "idle", "drain" or "close".
        ranks: The culprits. It is empty if the evidence names nobody.
        host: The host that the failure was on, where that applies.
        exit_code: The culprit's exit status, if it exited.
        signal: The signal that killed the culprit, if one did.
        survivors: The pids of any processes that outlived SIGKILL.
        hints: Advice that the evidence supports.
    """

    def __init__(
        self,
        summary: str,
        kind: FailureKind = FailureKind.ABORTED,
        phase: str = "idle",
        ranks: Sequence[int] = (),
        *,
        host: str | None = None,
        exit_code: int | None = None,
        signal: int | None = None,
        details: Sequence[str] = (),
        hints: Sequence[str] = (),
        evidence: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.kind = kind
        self.phase = phase
        self.ranks = tuple(ranks)
        self.host = host
        self.exit_code = exit_code
        self.signal = signal
        self.survivors: tuple[int, ...] = ()
        self.hints = tuple(hints)
        self._details = tuple(details)
        self._evidence = dict(evidence or {})

    def __str__(self) -> str:
        lines = [self.summary, *(f"  {line}" for line in self._details)]
        if self.survivors:
            lines.append(f"  not reaped after SIGKILL: pid {', '.join(map(str, self.survivors))}")
        return "\n".join([*lines, *(f"  hint: {hint}" for hint in self.hints)])

    def to_dict(self) -> dict[str, Any]:
        """The whole report as JSON-ready data."""
        return {
            "format": REPORT_FORMAT,
            "kind": self.kind.value,
            "phase": self.phase,
            "ranks": list(self.ranks),
            "host": self.host,
            "exit_code": self.exit_code,
            "signal": None if self.signal is None else int(self.signal),
            "survivors": list(self.survivors),
            "summary": self.summary,
            "hints": list(self.hints),
            "text": str(self),
            **copy.deepcopy(self._evidence),
        }


class PeerLost(RuntimeError):
    """Raised on a rank that has lost a peer or its group.

    Let it propagate, since it marks the rank as a victim and not a culprit. So do torch's own
    errors about a lost peer, and any error that is raised while one is being handled.
    """


class Unanimous(Exception):
    """Among a call's `recover` types: any error that all ranks raise before they communicate."""


class Diagnosis(RuntimeError):
    """Raised by code that already knows the kind of failure, and whom to blame.

    `ranks` are global ranks, empty when the evidence names nobody.
    """

    def __init__(
        self, message: str, kind: FailureKind = FailureKind.MISMATCH, ranks: Sequence[int] = ()
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.ranks = tuple(ranks)


class Eviction(Diagnosis):
    """One node was told to stop by `signal`. The same may be about to reach all the others."""

    def __init__(self, message: str, ranks: Sequence[int], signal: int) -> None:
        super().__init__(message, FailureKind.UNREACHABLE, ranks)
        self.signal = signal


def unreachable(message: str, ranks: Sequence[int] = ()) -> Diagnosis:
    return Diagnosis(message, FailureKind.UNREACHABLE, ranks)


def unplaceable(message: str, ranks: Sequence[int] = ()) -> Diagnosis:
    return Diagnosis(message, FailureKind.PLACEMENT, ranks)
