"""What ranks and agents report about a failure or a slow step."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..model.errors import FailureKind
from .digests import Digests
from .operations import OperationLog, Stack, WaitTotals

#: Makes a rank write its stack. It is SIGRTMAX - 3; applications mostly count up from SIGRTMIN.
DUMP_SIGNAL = 61

#: The id of the work of a rank that runs one program from its start to its end.
WHOLE_JOB = 0

#: A communicator's key, and the global ranks that send and receive.
Route = tuple[str, int, int]


class RankError(NamedTuple):
    """An exception, in a form that arrives even where the exception can't."""

    type: str
    message: str
    traceback: str
    stack: Stack = ()
    pickled: bytes | None = None
    module: str = "builtins"
    #: It, or an exception that it wraps, says only that a peer went away or never came.
    lost_peer: bool = False
    #: Set for SystemExit.
    exit_code: int | None = None
    #: Set for a `Diagnosis`: its kind and culprits.
    diagnosis: tuple[FailureKind, tuple[int, ...]] | None = None
    #: Facts about the rank's host that bear on this error, such as a limit that was reached.
    notes: tuple[str, ...] = ()
    #: torch or other native code raised it, or what it wraps. Only then do its words mean anything.
    from_torch: bool = False
    #: All that it lost is its connection to a store, which may be one of the user's own.
    lost_store: bool = False

    @property
    def headline(self) -> str:
        """Its type and the first line of its message."""
        first = next((line for line in self.message.splitlines() if line.strip()), "")
        return f"{self.type}: {first}" if first else self.type

    @property
    def exit_status(self) -> int:
        """Of a Python that it ends."""
        return 1 if self.exit_code is None else self.exit_code


class CollectiveCount(NamedTuple):
    """A rank's collectives on one communicator."""

    #: None where the members' counts did not begin together.
    total: int | None
    in_call: int
    #: The ranks that must have as many, even if they have never heard of it.
    members: Sequence[int] = ()


class CommSummary(NamedTuple):
    """What a rank communicated in one call."""

    #: A bit for each rank in an operation that this one began.
    partners: int
    #: Where the call may be recovered: by communicator.
    collectives: dict[str, CollectiveCount] | None = None
    #: Likewise its transfers, so far and in this call. Over both ends, matched ones add up to 0.
    balances: dict[Route, tuple[int, int]] | None = None
    #: Those two were wanted, and may not show all of the call's operations.
    unproven: bool = False

    def involves(self, rank: int) -> bool:
        return bool(self.partners >> rank & 1)


class Recovery(enum.IntEnum):
    """Whether the group may outlive a rank's error."""

    NONE = 0
    IN_STEP = 1  # if the call leaves nothing half done
    SKIPPED = 2  # the same, and this rank could not begin the call
    UNANIMOUS = 3  # if every rank raises the same type before it communicates


class Failed(NamedTuple):
    rank: int
    #: None for an error outside any step, such as in a peer message's handler.
    step: int | None
    error: RankError
    #: With any, the rank waits for `Resume`, so its next collective can't pair with a stale one.
    recovery: Recovery = Recovery.NONE
    comm: CommSummary | None = None


class Exited(NamedTuple):
    rank: int
    #: Negative for a signal; None where unknown.
    status: int | None
    output: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    #: Its resident bytes when the agent last looked.
    memory: int = 0


class HostFailed(NamedTuple):
    """Something of ours on the host broke, and no rank is to blame."""

    kind: str
    message: str
    error: RankError | None = None
    status: int | None = None
    output: tuple[str, ...] = ()


class OnGpu(NamedTuple):
    """A collective that NCCL's own recorder shows to be unfinished."""

    group: str
    sequence: int
    #: The GPU is known to have reached it.
    started: bool


class Child(NamedTuple):
    """A process that a rank has started."""

    pid: int
    name: str
    state: str
    #: It is one of torch's workers, which take no part in the group.
    passive: bool = False
    #: Empty unless it was forked from the rank, and could be asked safely.
    stack: Stack = ()


class RankView(NamedTuple):
    """A rank as its own side thread sees it."""

    #: The id of the work on the main thread. While it is idle that is None, unless `deferred`.
    work: int | None
    stack: Stack
    #: The stacks of other threads and tasks that run the user's code, by name.
    threads: dict[str, Stack]
    #: Something besides the main thread may still enter a collective or bring more work. A thread
    #: that waits in an operation does not count, since the log shows what it needs.
    background: bool
    #: The exception that the main thread has in flight, as in a slow `finally`.
    unwinding: RankError | None = None
    #: Bytes that its TCP connections have carried. Counted only while it waits.
    traffic: int = 0
    #: All of that background is threads that have never issued an operation.
    weak_doubt: bool = False
    #: The oldest. Read only by a deep inspection.
    on_gpu: OnGpu | None = None
    #: Its code has ended, and the rank joins its threads or runs its exit hooks.
    exiting: bool = False
    #: The main thread is idle, and `work` is the oldest that it has left to a future.
    deferred: bool = False
    #: `unwinding` is in an `except` block that may go on, and so is no failure of the rank's.
    is_handled: bool = False
    #: It has sent or handled a peer message before.
    uses_messages: bool = False
    #: The main thread sleeps with no limit, and only threads that wait in operations can wake it.
    is_parked: bool = False

    @property
    def is_idle(self) -> bool:
        return self.work is None

    @property
    def failure(self) -> RankError | None:
        """The exception that will end its step, or has ended its part in the group."""
        return None if self.is_handled else self.unwinding


class Evidence(NamedTuple):
    """A rank as its observer sees it."""

    rank: int
    #: The main thread's state letter in /proc, or "X" when the process is gone.
    state: str
    cpu_seconds: float
    memory: int = 0
    #: None when the rank did not answer or was not asked.
    view: RankView | None = None
    #: The stack that a signal got from a rank that did not answer.
    forced_stack: Stack = ()
    output: tuple[str, ...] = ()
    #: Facts about the host, such as a full /dev/shm.
    notes: tuple[str, ...] = ()
    #: Its last `ctx.progress` message, which the coordinator adds.
    progress: str | None = None
    #: None when the rank does not record.
    log: OperationLog | None = None
    children: tuple[Child, ...] = ()
    #: Read only at `Depth.TOTALS`.
    totals: WaitTotals | None = None
    #: Read only at `Depth.DIGESTS`.
    digests: Digests | None = None

    @property
    def stack(self) -> Stack:
        return self.view.stack if self.view else self.forced_stack

    def as_gone(self) -> "Evidence":
        """The same for a rank of which only the log still counts."""
        return self._replace(state="X", view=None)

    @property
    def is_halted(self) -> bool:
        """Stopped by a signal or a debugger."""
        return self.state in ("T", "t")

    @property
    def is_gone(self) -> bool:
        return self.state in ("X", "Z")


#: By rank.
AllEvidence = Mapping[int, Evidence]


class Verdict(NamedTuple):
    """What the evidence shows. The caller's `GroupError` is made from it.

    Most verdicts are found without knowing where the group was. `blame.place` then adds that.
    """

    kind: FailureKind
    #: The culprits; empty when the evidence names nobody.
    ranks: tuple[int, ...]
    #: A clause until the verdict is placed, and from then on the report's first line.
    summary: str
    details: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    error: RankError | None = None
    #: Empty until the verdict is placed.
    phase: str = ""
    host: str | None = None
    #: The culprit's exit status. Negative for a signal.
    status: int | None = None
    victims: tuple[int, ...] = ()
    evidence: AllEvidence | None = None
    #: The lines on where the ranks parted, if the evidence is not to be searched for that.
    parting: tuple[str, ...] | None = None


class Counters(NamedTuple):
    """One atomic snapshot of a rank's messages, for termination detection. Zeros are left out."""

    #: By receiver, counted before the message leaves. Holds count as messages to oneself.
    sent: dict[int, int]
    #: By sender, counted when the handler has finished.
    handled: dict[int, int]
    #: The names of running handlers and open holds.
    running: tuple[str, ...] = ()
    #: The names of handlers that only wait for a reply. They are not in `running`.
    waiting: tuple[str, ...] = ()
