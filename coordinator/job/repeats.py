"""Notices a job whose attempts fail in the same way at the same place."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..diagnosis import stacks
from ..diagnosis.operations import Frame, Stack
from ..diagnosis.report.data import traceback_in
from ..model.errors import FailureKind, GroupError
from ..model.text import describe_exit, printable

_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (.*)')
#: These say nothing about the script.
_OF_HOSTS = (FailureKind.UNREACHABLE, FailureKind.PLACEMENT, FailureKind.ABORTED)


class _Symptom(NamedTuple):
    how: str
    #: Empty where the report does not show it.
    where: Stack


def _place(report: Mapping[str, Any]) -> Stack:
    """Where the first culprit raised, or else where it stood or last communicated."""
    if found := _FRAME.findall(traceback_in(report)):
        return tuple(Frame(file, int(line), function) for file, line, function in found)
    for seen in report.get("evidence", ()):
        if seen["rank"] in report["ranks"]:
            sites = [each["site"] for each in seen["collectives"][-1:]]
            return tuple(
                Frame(**frame) for frame in next(filter(None, [seen["stack"], *sites]), ())
            )
    return ()


def _symptom(error: GroupError) -> _Symptom:
    report, status = error.to_dict(), -error.signal if error.signal else error.exit_code
    if error.kind == FailureKind.EXCEPTION and report.get("exception"):
        how = printable(report["exception"]["type"])
    else:
        how = error.kind.value if status is None else f"a rank {describe_exit(status)}"
    return _Symptom(how, _place(report))


class RepeatFinder:
    def __init__(self) -> None:
        self._last: _Symptom | None = None
        self._count = 0

    def note(self, error: GroupError) -> str | None:
        """Takes an attempt's failure. Returns a line for the user if it is like the one before."""
        symptom = None if error.kind in _OF_HOSTS else _symptom(error)
        self._count = self._count + 1 if symptom == self._last else 1
        self._last = symptom
        if symptom is None or self._count == 1:
            return None
        fact = f"{self._count} attempts in a row have failed in the same way"
        if not symptom.where:
            return f"{fact}: {symptom.how}"
        return (
            f"{fact} at the same place: {symptom.how}, in {stacks.place(symptom.where)}. "
            "If the cause is in the script or its data, no restart will help"
        )
