"""What a rank's operation log says. `oplog/` writes and reads it."""

import enum
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

#: The source of a receive from anyone, and the root of a collective that has none.
ANY = -1
#: What a series counts.
COLLECTIVE, SEND, RECV, STORE = "collective", "send", "recv", "store"
#: The backends of our own all-reduce, of `ctx.collective`, and of the making of a group.
CUSTOM, ENGINE, CREATION = "custom", "engine", "creation"
#: The names of waits whose other side is unknown: in a constructor, and on a handle.
RENDEZVOUS, UNKNOWN_WAIT = "a rendezvous", "wait()"
#: No member gets through one of these before every member has entered it.
SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
#: Nobody gets through these without the root, and the root not through those without everybody.
FROM_ROOT, TO_ROOT = frozenset({"broadcast", "scatter"}), frozenset({"gather", "reduce"})
#: The dtypes in which any tensor's bytes may be moved.
RAW_BYTES = frozenset({"Byte", "Char"})
#: A queue with this bit is a GPU's stream, and any other a thread.
STREAM = 1 << 63
#: The rest of such a queue's number is the GPU's index, above the stream's address.
GPU_SHIFT = 56

#: The pools for each group, peer and direction. It is prime, so that evenly spaced tags spread.
_POOLS = 13
_SPELLING = re.compile("_(into_tensor|tensor|single|coalesced)")
_ONE_SIDED = re.compile("broadcast|bcast|send|recv|transfer|(?<!all)(?<!all_)gather")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


#: Outermost frame first.
Stack = tuple[Frame, ...]


class Communicator(NamedTuple):
    """One backend of one process group, or anything else whose members keep one order."""

    #: Equal on all members, and different for groups that were made differently.
    key: str
    label: str
    #: Global ranks. A range where they are evenly spaced, so that a large world stays small.
    members: Sequence[int]
    backend: str
    #: torch's name for the group.
    name: str = ""
    #: When a wait returns, the operation has run. Otherwise it may only be queued, as on NCCL.
    blocking: bool = True
    #: Its members are known to be our ranks. Otherwise only those that list it are.
    certain: bool = True
    #: Its counts began when it was made. Otherwise members' numbers may be out of line.
    exact: bool = True


class Series(NamedTuple):
    """Operations that are numbered together: a group's collectives, or one kind of transfer."""

    group: str
    role: str = COLLECTIVE
    #: The global rank at the other end.
    peer: int = ANY
    tag: int = 0


class TagPool(NamedTuple):
    """The transfers with those tags of one pool that have no count of their own."""

    issued: int
    #: The sum of their tags' weights, modulo `WEIGHT_MODULUS`.
    weight: int


WEIGHT_MODULUS = 1 << 63


#: Waits on the store that the group's ranks share.
OUR_STORE = Series("", STORE)


class Completion(enum.IntEnum):
    PENDING = 0
    #: The rank has waited for it, on a backend that may have done no more than queue it.
    QUEUED = 1
    DONE = 2
    FAILED = 3
    #: The backend would not take it, and it has given its sequence number back.
    REFUSED = 4


class Operation(NamedTuple):
    """An entry of the log, or a thread's wait on one."""

    #: Counts all of the rank's operations from 1. Negative for a wait that is no entry.
    number: int
    #: None where the other side is unknown, or may be outside the group.
    series: Series | None
    #: Counts from 1 in the series, or in its pool if it has no count of its own.
    sequence: int
    op: str
    #: An index into the members.
    root: int = ANY
    sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    #: Negative where members may rightly differ.
    nbytes: int = -1
    #: For a store.
    keys: tuple[str, ...] = ()
    #: As `ReduceOp` names it. Empty for an operation that only moves data.
    reduction: str = ""
    #: The innermost few frames of the user's code, and the function of torch's that it called.
    site: Stack = ()
    thread: int = 0
    #: The GPU stream, or else the thread, in whose order it runs.
    queue: int = 0
    #: The wait's own limit in seconds, or 0.
    limit: float = 0.0
    #: On the host's monotonic clock.
    issued: float = 0.0
    outcome: int = Completion.PENDING
    #: Operations of `bound_queue` with a higher number than this run after it.
    binds_after: int = 0
    completed: float = 0.0
    #: The queue that was current when the rank waited for it. 0 stands for its own.
    bound_queue: int = 0


class OperationLog(NamedTuple):
    """One rank's, at one moment."""

    communicators: dict[str, Communicator]
    #: Operations issued so far. Negative where some go unrecorded.
    counts: dict[Series, int]
    #: Oldest first.
    recent: tuple[Operation, ...] = ()
    #: What the thread that runs steps is blocked in, outermost first.
    waits: tuple[Operation, ...] = ()
    other_waits: tuple[Operation, ...] = ()
    #: The last wait that raised, unless the rank has since completed an operation.
    failed: Operation | None = None
    #: How many operations it has issued, and how many waits have ended well.
    issued: int = 0
    completions: int = 0
    #: False once a series could not be counted, so that a missing count proves nothing.
    complete: bool = True
    #: When it was read, on the host's monotonic clock.
    read_at: float = 0.0
    #: By `pool_of`.
    pools: Mapping[Series, TagPool] = {}
    #: It has dropped groups that were destroyed long ago, so one that it lacks may be of those.
    forgetful: bool = False
    #: The keys of the communicators that it has destroyed, and not yet forgotten.
    destroyed: frozenset[str] = frozenset()
    #: The last wait for other ranks that raised with no limit to end it, however long ago.
    lost: Operation | None = None

    def is_pooled(self, series: Series) -> bool:
        """Whether any operations of `series` are counted in a pool. Tag 0 never is."""
        return bool(series.tag) and series not in self.counts and pool_of(series) in self.pools

    def communicator(self, operation: Operation) -> Communicator | None:
        return self.communicators.get(operation.series.group) if operation.series else None


class MutualWaits(NamedTuple):
    """A rank's waits in those collectives of one communicator that need every member."""

    #: Counts all of the communicator's collectives.
    issued: int = 0
    seconds: float = 0.0
    #: The same for threads other than the one that runs steps.
    seconds_elsewhere: float = 0.0


class WaitTotals(NamedTuple):
    """How long a rank has waited since it started. A wait that goes on counts so far."""

    #: On the host's monotonic clock.
    read_at: float
    #: In operations of every kind, on the thread that runs steps.
    seconds: float
    #: By communicator.
    mutual: dict[str, MutualWaits]
    #: For how long that thread was ready to run, and had no CPU.
    for_cpu: float = 0.0
    #: How many sends and receives it has issued, by the rank at the other end.
    transfers: Mapping[int, int] = {}
    #: Where torch's all-reduces are rerouted: how many took the backend, and the fast path.
    all_reduces: tuple[int, int] = (0, 0)
    #: As in `OperationLog`.
    completions: int = 0
    #: The age of the oldest wait that goes on, on any thread.
    longest_wait: float = 0.0


def is_mutual(op: str, engine: bool) -> bool:
    """Whether every member waits for every other. An engine's block does, unless its name says."""
    if engine:
        return not _ONE_SIDED.search(op)
    return family(op) in SYMMETRIC or family(op) in ("all_to_all", "monitored_barrier")


@lru_cache(256)
def family(op: str) -> str:
    """Equal for the spellings of one collective."""
    return _SPELLING.sub("", op)


def compact(members: Sequence[int]) -> Sequence[int]:
    """The same ranks in the same order, as a range if they make one."""
    if isinstance(members, range) or len(members) < 2 or members[0] >= members[1]:
        return members if isinstance(members, range) else tuple(members)
    spaced = range(members[0], members[-1] + 1, members[1] - members[0])
    return spaced if tuple(spaced) == tuple(members) else tuple(members)


def pool_of(series: Series) -> Series:
    """Names the pool in which these transfers are counted, if they have no count of their own."""
    return series._replace(tag=series.tag % _POOLS)


@lru_cache(4096)
def tag_weight(tag: int) -> int:
    """A positive number that looks random, so that sums are equal only for the same tags."""
    return 1 + int.from_bytes(hashlib.blake2s(b"%d" % tag, digest_size=7).digest())


def is_side_stream(queue: int) -> bool:
    """Whether it is a GPU's stream other than the default one, whose address is 0."""
    return queue >= STREAM and queue % (1 << GPU_SHIFT) != 0


def meeting(rank: int, operation: Operation) -> tuple[object, ...]:
    """Equal for the members' entries of one collective, and for the two ends of one transfer."""
    assert operation.series
    group, role, peer, tag = operation.series
    if role == COLLECTIVE:
        return group, operation.sequence
    ends = (rank, peer) if role == SEND else (peer, rank)
    return group, operation.sequence, *ends, tag


def other_end(rank: int, series: Series) -> Series:
    """The series in which the others count their part."""
    if series.role == COLLECTIVE:
        return series
    return Series(series.group, RECV if series.role == SEND else SEND, rank, series.tag)
