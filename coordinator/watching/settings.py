"""What the user has asked of the watch, and the variables that carry it to the ranks."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

from ..model.durations import option_seconds
from ..model.errors import SpecError
from ..model.text import shorten

VARIABLE = "COORDINATOR_WATCH"
STALL, REPORT = f"{VARIABLE}_STALL", f"{VARIABLE}_REPORT"
#: `coordinator watch` sets it to the name of the socket that hands out the command's stderr.
COMMAND = f"{VARIABLE}_COMMAND"
_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")


class WatchSettings(NamedTuple):
    kill: bool = False
    stall: float = math.inf
    #: An absolute path.
    report: str | None = None
    command: str | None = None


def stall_seconds(name: str, value: object) -> float:
    if not (seconds := option_seconds(name, str(value))):
        raise SpecError(f"{name} must be more than 0; inf turns it off")
    return seconds


def from_variables(environ: Mapping[str, str]) -> WatchSettings | None:
    """None if the watch is off. Raises `SpecError`."""
    mode = environ.get(VARIABLE, "").strip().lower()
    if mode in _OFF:
        return None
    if mode not in (*_ON, "kill"):
        raise SpecError(f"{VARIABLE} must be 1, kill or 0, not {shorten(repr(mode), 40)}")
    report = environ.get(REPORT)
    return WatchSettings(
        mode == "kill",
        stall_seconds(STALL, environ.get(STALL) or "inf"),
        os.path.abspath(report) if report else None,
        environ.get(COMMAND),
    )
