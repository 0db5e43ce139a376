"""What a node and the coordinating node say to each other, once both have proved the token.

Each first sends its `greeting`, which any version can read. The ranks' traffic does not pass here:
the coordinator dials each node's agent.
"""

import os
import socket
import stat
import sys
from typing import Any, NamedTuple

from ...model.text import printable, shorten
from ...model.version import VERSION
from ...system import procfs
from ...wire.auth import Endpoint, notice_silence
from . import slurm

#: How long either end's host may be silent, until a group brings its `Timeouts.heartbeat`.
FIRST_SILENCE = 30.0

# Node to coordinator


class Join(NamedTuple):
    host: str
    #: What Slurm calls it, if that started it.
    slurm_name: str | None = None
    node_rank: int | None = None
    #: How many ranks it runs. None leaves that to the coordinator.
    ranks: int | None = None
    #: The fewest and the most nodes, if it was told.
    sizes: tuple[int, int] | None = None
    #: What `coordinator run` was asked to do there.
    task: Any = None
    #: Is equal for nodes whose messages end up in one log.
    log: object = None


class Opened(NamedTuple):
    lease: int
    endpoint: Endpoint
    #: The agent's secret is derived from this and the token.
    salt: bytes


class OpenFailed(NamedTuple):
    lease: int
    reason: str


class Released(NamedTuple):
    lease: int
    survivors: tuple[int, ...]


class Signalled(NamedTuple):
    number: int


class OutputWritten(NamedTuple):
    """Answers `WriteOutput`."""

    #: None of it was lost.
    whole: bool


# Coordinator to node


class Open(NamedTuple):
    """Asks for an agent for one group."""

    lease: int
    ranks: tuple[int, ...]
    #: The restarts so far.
    attempt: int
    silence: float
    grace: float
    #: The job will need the node again if this group fails.
    may_restart: bool = False


class Release(NamedTuple):
    lease: int
    #: Its agent did not confirm its sweep, and must be ended.
    broken: bool


class News(NamedTuple):
    message: str
    details: tuple[str, ...] = ()


class Failure(NamedTuple):
    #: As `GroupError.to_dict` gives it.
    report: dict[str, Any]
    #: False where another node prints it to the same log.
    is_printed: bool = True


class Refused(NamedTuple):
    reason: str


class WriteOutput(NamedTuple):
    """The ranks have succeeded. So has the job, if every node can write all of their output."""


class JobEnded(NamedTuple):
    status: int


# Either way


class Ping(NamedTuple):
    pass


class Pong(NamedTuple):
    pass


def greeting(job_id: str) -> tuple[str, str]:
    return VERSION, job_id


def disagreement(nodes: tuple[str, str], coordinators: tuple[str, str]) -> str | None:
    """Why a node with the first greeting can't join a coordinator with the second."""
    for what, *values in zip(("version", "job id"), nodes, coordinators, strict=False):
        if values[0] != values[1]:
            theirs, ours = (printable(shorten(str(value), 80)) for value in values)
            return f"its {what} is '{theirs}', and the coordinating node's is '{ours}'"
    return None


def limit_silence(sock: socket.socket, seconds: float) -> None:
    """It is the other kernel that must answer: a command that is stopped or busy is no fault."""
    if sock.fileno() >= 0:
        notice_silence(sock, seconds + 1, idle=1)


def own_log() -> object:
    """What `Join.log` is for this process. None if that can't be told."""
    try:
        found, boot = os.fstat(sys.stderr.fileno()), procfs.read("/proc/sys/kernel/random/boot_id")
    except (AttributeError, OSError):  # It has no stderr, or one that is no file.
        return None
    # srun gathers its tasks' pipes in one place. A file for each task is opened for that task.
    if stat.S_ISFIFO(found.st_mode) and (step := slurm.current_step()):
        return str(step)
    return (boot, found.st_dev, found.st_ino) if boot else None
