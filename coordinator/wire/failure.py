"""Turns a `Verdict` into the `GroupError` that the user gets."""

import signal

from ..diagnosis.evidence import Verdict
from ..diagnosis.report.data import evidence_to_dict
from ..model.errors import Diagnosis, FailureKind, GroupError
from ..model.text import printable
from ..system.limits import notes_for
from .exceptions import capture, stand_in

_SIGNALS = {int(number): number for number in signal.Signals}


def group_error(cause: Verdict, group: str) -> GroupError:
    """With a stand-in as its `__cause__`: rebuilding the real one may import, and so block."""
    status, remote = cause.status, cause.error
    error = GroupError(
        printable(cause.summary),
        cause.kind,
        cause.phase,
        cause.ranks,
        host=cause.host,
        exit_code=status if status is not None and status >= 0 else None,
        signal=_SIGNALS.get(-status, -status) if status is not None and status < 0 else None,
        details=[printable(line) for line in cause.details],
        hints=[printable(hint) for hint in cause.hints],
        evidence={
            "group": group,
            "victims": list(cause.victims),
            "exception": remote
            and {"type": remote.type, "message": remote.message, "traceback": remote.traceback},
            "evidence": evidence_to_dict(cause.evidence or {}),
        },
    )
    if remote:
        error.__cause__ = stand_in(remote)
    return error


def verdict_on(error: BaseException) -> Verdict:
    """For an error in the caller's own process: a launcher's, or one of ours."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, Diagnosis):
        cause = capture(error.__cause__) if error.__cause__ else None
        text = str(error)
        return Verdict(error.kind, error.ranks, text, hints=notes_for(text), error=cause)
    report = capture(error)
    summary = f"{report.type}: {report.message}"
    return Verdict(FailureKind.EXCEPTION, (), summary, hints=report.notes, error=report)
