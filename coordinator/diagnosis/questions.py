"""What observers and probes are asked, and how they answer."""

import enum
from typing import NamedTuple

from .digests import Wanted
from .evidence import Evidence, RankView

#: The entries of each log that an `Inspection` takes, unless it is for a trace.
INSPECTION_TAIL = 32


class Depth(enum.IntEnum):
    """How closely to look at a rank."""

    DIGESTS = -2  # only what it has done together with others
    TOTALS = -1  # only how long the rank has waited
    PROCFS = 0  # /proc and the log alone; immediate
    LIGHT = 1  # also asks its probe
    LIVE = 2  # adds output and host facts, and forces a stack from a silent rank if that is safe
    FULL = 3  # forces it even if the signal may cut a native sleep short; for a group that ends


class Inspect(NamedTuple):
    """Asks an observer about its ranks, or a probe about its own."""

    id: int
    depth: Depth
    #: A person is waiting for it, so a silent rank gets less time.
    brisk: bool = False
    #: How many entries of each log, in place of what the depth takes.
    tail: int | None = None
    #: For `Depth.DIGESTS`.
    wanted: Wanted | None = None


class Inspected(NamedTuple):
    """An observer's answer."""

    id: int
    evidence: tuple[Evidence, ...]


class Viewed(NamedTuple):
    """A probe's answer."""

    id: int
    view: RankView


class Hello(NamedTuple):
    """A probe's first message, which tells its observer where to look in the rank's process."""

    #: The descriptor that the rank dumps its stack to on a signal, if it does.
    dump_fd: int | None
    #: The native id of the rank's main thread.
    thread: int
    #: The descriptor of its operation log. With None, the observer keeps the log that it has.
    log_fd: int | None
    #: Set by a rank that runs a command: the process to look at, which may be a descendant.
    pid: int = 0


def sampling_interval(size: int) -> float:
    """Between two samples of the logs. It grows with the job, to bound the judge's work."""
    return max(0.48, size / 2048)
