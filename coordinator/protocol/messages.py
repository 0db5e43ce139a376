"""Everything that the coordinator, agents and ranks say to each other.

A connection between two of them is ordered. The coordinator talks to hosts; an agent fans a message
out to its ranks and sends their answers up in batches (lists).

`Step` and `Done` travel bare, as plain tuples: naming their classes costs a sixth of a call.
"""

import enum
from typing import Any, Literal, NamedTuple

from ..diagnosis.evidence import Counters, Evidence, RankError, RankView, Route

#: The user's data, pickled. Only the two ends open it.
Payload = Any
Address = tuple[str, int]
#: A `Step` on its way down, or a `Done` on its way up.
AsTuple = tuple[Any, ...]
#: How long an agent tries to reap what it has killed, in seconds.
REAP_LIMIT = 5.0

# Coordinator to agent


class RankSlot(NamedTuple):
    """One rank of a host."""

    rank: int
    env: dict[str, str]
    #: None for a process of ours. Others attach themselves to the agent.
    hosted: Literal["driver", "actor"] | None = None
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


class Action(enum.IntEnum):
    """What a step does, and what its payload holds."""

    SETUP = 0  # Setup
    PHASE = 1  # nothing for a built-in phase, else the sealed function
    CALL = 2  # sealed (target, args, kwargs, recover)
    OPEN = 3  # the same; makes a generator, which the step's id then names
    NEXT = 4  # the stream's id
    SHUT = 5  # the stream's id
    SCRIPT = 6  # sealed function; the process then exits
    # These three have the seconds that are left of the close.
    CLOSE = 7  # the worker's close(); answers whether threads are running
    LEAVE = 8  # destroy the groups; a process of ours then exits
    JOIN = 9  # between those two, if so: wait for the threads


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
    """What every rank needs of the spec."""

    group: str
    #: Proves membership on connections between ranks.
    secret: bytes
    tensor_parallel: int
    pipeline_parallel: int
    data_parallel: int
    device: str
    dtype: str | None
    seed: int | None
    process_group: str
    custom_all_reduce: str
    collective_timeout: float
    heartbeat: float
    #: A sealed `hook(ctx, step)`, run before each step. The test harness injects faults with it.
    hook: Payload = None
    share_gpus: bool = False


class Setup(NamedTuple):
    settings: GroupSettings
    store: Address
    hosts: int
    #: Whether any rank lives in a process that is not ours.
    any_hosted: bool


class Resume(NamedTuple):
    """Lets ranks go on after a recoverable error."""

    ranks: tuple[int, ...]


class Depth(enum.IntEnum):
    PROCFS = 0  # /proc alone; immediate
    PROBE = 1  # also asks the rank
    LIVE = 2  # adds output and host facts, and forces a stack from a silent rank if that is safe
    FULL = 3  # forces it even if the signal may cut a native sleep short; for a group that ends


class Inspect(NamedTuple):
    id: int
    depth: Depth


class Count(NamedTuple):
    id: int


class Kill(NamedTuple):
    """Ends the group on a host. After a clean close it only sweeps up. A second ends the grace."""

    grace: float
    clean: bool


ToHost = Launch | Step | Resume | Inspect | Count | Kill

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
    hosted: str | None
    gpu: int | None = None


# Rank to agent


class Hello(NamedTuple):
    """A rank's first message on its side channel."""

    #: The descriptor that the rank dumps its stack to on a signal, if it does.
    dump_fd: int | None
    #: The native id of the thread that runs steps.
    thread: int


class Viewed(NamedTuple):
    """Answers `Inspect`."""

    id: int
    view: RankView


# Rank or agent to coordinator


class Launched(NamedTuple):
    host: str
    pids: dict[int, int]
    #: From the first host only.
    store: Address | None


class CommSummary(NamedTuple):
    """What a rank communicated in one call."""

    #: A bit for each rank in an operation that this one began.
    partners: int
    #: Where the call may be recovered, by communicator: the collectives issued so far, if torch's
    #: recorder shows that, and at most how many were in this call.
    collectives: dict[str, tuple[int | None, int]] | None = None
    #: Likewise its transfers, so far and in this call. Over both ends, matched ones add up to 0.
    balances: dict[Route, tuple[int, int]] | None = None

    def involves(self, rank: int) -> bool:
        return bool(self.partners >> rank & 1)


class Recovery(enum.IntEnum):
    """Whether the group may outlive a rank's error."""

    NONE = 0
    IN_STEP = 1  # if the call leaves nothing half done
    SKIPPED = 2  # the same, and this rank could not begin the call
    UNANIMOUS = 3  # if every rank raises the same type before it communicates


class Done(NamedTuple):
    rank: int
    step: int
    #: Sealed for a call; plain data for a built-in phase.
    value: Payload = None
    comm: CommSummary | None = None
    #: A stream's generator has ended.
    exhausted: bool = False


class Failed(NamedTuple):
    rank: int
    #: None for an error outside any step, such as in a peer message's handler.
    step: int | None
    error: RankError
    #: With any, the rank waits for `Resume`, so its next collective can't pair with a stale one.
    recovery: Recovery = Recovery.NONE
    comm: CommSummary | None = None


class Progress(NamedTuple):
    rank: int
    message: str


class Notice(NamedTuple):
    """Something for the log that is not progress."""

    rank: int | None
    message: str


class Exited(NamedTuple):
    rank: int
    #: Negative for a signal; None where unknown.
    status: int | None
    output: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class HostFailed(NamedTuple):
    """Something of ours on the host broke, and no rank is to blame."""

    kind: str
    message: str
    error: RankError | None = None
    status: int | None = None
    output: tuple[str, ...] = ()


class Heartbeat(NamedTuple):
    #: Ranks that a signal has stopped.
    stopped: tuple[int, ...] = ()
    #: Likewise the store, and templates that ranks are awaited from, each as a report names it.
    helpers: tuple[str, ...] = ()


class Inspected(NamedTuple):
    id: int
    evidence: tuple[Evidence, ...]


class Counted(NamedTuple):
    rank: int
    id: int
    counters: Counters


class Output(NamedTuple):
    #: None for the template and the store.
    rank: int | None
    stream: Literal["stdout", "stderr"]
    lines: tuple[str, ...]


class Swept(NamedTuple):
    survivors: tuple[int, ...] = ()


FromHost = (
    Launched
    | Done
    | Failed
    | Progress
    | Notice
    | Exited
    | HostFailed
    | Heartbeat
    | Inspected
    | Counted
    | Swept
)
