"""Everything that the coordinator, agents and ranks say to each other.

A connection between two of them is ordered. The coordinator talks to hosts; an agent fans a message
out to its ranks and sends their answers up in batches (lists).

`Step` and `Done` travel bare, as plain tuples: naming their classes costs a sixth of a call.
"""

import enum
from signal import SIGTERM
from typing import Any, Literal, NamedTuple

from ..diagnosis.digests import Mark
from ..diagnosis.endings import Ending
from ..diagnosis.evidence import (
    CommSummary,
    Counters,
    Exited,
    Failed,
    HostFailed,
)
from ..diagnosis.questions import Inspect, Inspected
from ..model.spec import GroupSpec

#: The user's data, pickled. Only the two ends open it.
Payload = Any
Address = tuple[str, int]
#: A `Step` on its way down, or a `Done` on its way up.
AsTuple = tuple[Any, ...]
#: How long an agent tries to reap what it has killed, in seconds.
REAP_LIMIT = 5.0
#: For the coordinator to answer a `Query`, after which it gives what it knows without the ranks.
QUERY_LIMIT = 5.0
#: A scheduler signals many of a job's processes, and all of that is heard of within this time.
SAME_SIGNAL_SECONDS = 5.0

# Coordinator to agent


class Location(enum.StrEnum):
    """Where a rank lives. Agent and rank each choose their behaviour from it, once."""

    PROCESS = "process"  # A process of ours. The other two are called hosted.
    CALLER = "caller"
    ACTOR = "actor"


class RankSlot(NamedTuple):
    """One rank of a host."""

    rank: int
    env: dict[str, str]
    location: Location = Location.PROCESS
    #: The index of a hosted rank's GPU among those its process sees, where not its local rank.
    gpu: int | None = None


class Launch(NamedTuple):
    slots: tuple[RankSlot, ...]
    world_size: int
    host_index: int
    #: The address that other hosts reach this one at; None when the group has one host.
    address: str | None
    interface: str | None
    #: The ranks' base environment, working directory and import path.
    environ: dict[str, str]
    cwd: str | None
    path: tuple[str, ...]
    preload: tuple[str, ...]
    start_method: str
    heartbeat: float
    #: Whether an abort kills the actors that host ranks.
    kill_actors: bool = False
    #: The host's number among the nodes that a scheduler started.
    node: int | None = None
    #: The port at which the user expects the store.
    master_port: int | None = None
    grace: float = 0.0
    #: The names and addresses of the host at which the user expects `master_port`.
    master_hosts: tuple[str, ...] = ()


class Action(enum.IntEnum):
    """What a step does, and what its payload holds."""

    SETUP = 0  # Setup
    PHASE = 1  # nothing for a built-in phase, else the function
    CALL = 2  # (target, args, kwargs, recover)
    OPEN = 3  # the same; makes a generator, which the step's id then names
    NEXT = 4  # the stream's id
    SHUT = 5  # the stream's id
    SCRIPT = 6  # a function; the process then exits
    # These three have the seconds that are left of the close.
    CLOSE = 7  # the worker's close(); answers whether threads are running
    LEAVE = 8  # destroy the groups; a process of ours then exits
    JOIN = 9  # between those two, if so: wait for the threads


#: A rank that has ended one of these has left its group.
LAST_ACTIONS = frozenset({Action.SCRIPT, Action.LEAVE})


class Step(NamedTuple):
    """Work for a rank's main thread. Ranks run steps in the order sent."""

    id: int
    #: An `Action`; a plain int pickles much faster.
    action: int
    name: str
    payload: Payload = None
    #: None means all.
    ranks: tuple[int, ...] | None = None
    #: The ranks whose result is wanted; None means all.
    reply: tuple[int, ...] | None = None
    #: Payloads by rank, in place of `payload`.
    each: dict[int, Payload] | None = None


class GroupSettings(NamedTuple):
    group: str
    #: Proves membership on connections between ranks.
    secret: bytes
    #: Without `env`, and with `dtype` as a name, so that an agent can unpickle it.
    spec: GroupSpec
    #: `hook(ctx, step)`, run before each step. The test harness injects faults with it.
    hook: Payload = None
    #: Shared by the groups of one supervisor. What they keep is named after it.
    scope: bytes | None = None


class Setup(NamedTuple):
    settings: GroupSettings
    store: Address
    hosts: int
    #: Whether any rank lives in a process that is not ours.
    any_hosted: bool


class Resume(NamedTuple):
    """Lets ranks go on after a recoverable error, or after `FlushOutput`."""

    ranks: tuple[int, ...]


class Query(NamedTuple):
    """From an agent: `coordinator inspect` on its host asks about the whole group."""

    id: int
    #: "summary", "inspection" or "trace".
    form: str


class QueryAnswer(NamedTuple):
    """Two for each `Query`; see `wire/queries.py`."""

    id: int
    json: bytes


class Count(NamedTuple):
    id: int


class Kill(NamedTuple):
    """Ends the group on a host. After a clean close it only sweeps up. A second ends the grace."""

    grace: float
    clean: bool
    #: What the ranks get at the start of the grace.
    signal: int = SIGTERM
    #: After a deadlock: the ranks that wait. Their agents then keep sending `OnlyStuck`.
    stuck: tuple[int, ...] = ()


class Stop(NamedTuple):
    """Begins the grace of a script's ranks ahead of the verdict, which `Kill` then follows."""

    signal: int


class Forward(NamedTuple):
    """A signal for the ranks of a script, which goes on."""

    signal: int


ToHost = Launch | Step | Resume | Inspect | Count | Stop | Kill | Forward | QueryAnswer

# Agent to rank


class Identity(NamedTuple):
    rank: int
    local_rank: int
    world_size: int
    host_index: int
    host: str
    address: str
    interface: str
    #: Changes to the process's environment; None removes a variable.
    environ: dict[str, str | None]
    cwd: str | None
    path: tuple[str, ...]
    gpu: int | None = None
    master_port: int | None = None
    master_hosts: tuple[str, ...] = ()


# Rank or agent to coordinator


class Launched(NamedTuple):
    host: str
    pids: dict[int, int]
    #: From the first host only.
    store: Address | None


class Done(NamedTuple):
    rank: int
    step: int
    #: Serialized for a call; plain data for a built-in phase.
    value: Payload = None
    comm: CommSummary | None = None
    #: A stream's generator has ended.
    exhausted: bool = False
    #: Of the series that the rank has used since its last `Done`.
    marks: tuple[Mark, ...] = ()


class Deferred(NamedTuple):
    """The rank goes on to its next step. Its `Done` or `Failed` for this one comes later."""

    rank: int
    step: int


class Progress(NamedTuple):
    rank: int
    message: str


class Notice(NamedTuple):
    """Something for the log that is not progress."""

    rank: int | None
    message: str
    #: Of the notices that share a topic, as several ranks may send, the user gets the first.
    topic: str = ""


class Debugging(NamedTuple):
    """The rank has come to a debugger's prompt, or has left it."""

    rank: int
    at_prompt: bool


class Heartbeat(NamedTuple):
    #: Ranks that a signal has stopped.
    stopped: tuple[int, ...] = ()
    #: Likewise the store, and templates that ranks are awaited from, each as a report names it.
    helpers: tuple[str, ...] = ()


class Counted(NamedTuple):
    rank: int
    id: int
    counters: Counters


class Output(NamedTuple):
    #: None for the template and the store.
    rank: int | None
    stream: Literal["stdout", "stderr"]
    #: As it was written. It ends with a line, unless the writer has paused.
    data: bytes


class FlushOutput(NamedTuple):
    """Follows a rank's output to where that is printed, and is answered there with `Resume`."""

    rank: int


class HostSignalled(NamedTuple):
    """A signal that stops jobs has come to the agent itself, and so most likely to its ranks."""


class OnlyStuck(NamedTuple):
    """Whether each rank that is left on the host is still where `Kill.stuck` found it."""

    holds: bool


class Swept(NamedTuple):
    survivors: tuple[int, ...] = ()
    #: Of the ranks that were given a grace.
    endings: tuple[Ending, ...] = ()


FromAgent = (
    Launched | Exited | HostFailed | Heartbeat | Inspected | HostSignalled | OnlyStuck | Swept
)
FromHost = FromAgent | Done | Deferred | Failed | Progress | Notice | Debugging | Counted
