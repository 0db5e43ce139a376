"""The digest of a series of operations, and what observers are asked about it.

Each operation has a weight, and the digest is a polynomial in those weights. Its low bits depend
only on the weights' low bits, so one number holds three digests, each within the next:

- `CERTAIN` has what can never differ between healthy ranks. A difference there is proof.
- `ARGUMENTS` adds what may, such as the dtype of raw bytes. The operations themselves then decide.
- The whole adds the call sites, which prove nothing.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .operations import (
    ANY,
    COLLECTIVE,
    CREATION,
    RECV,
    SEND,
    Communicator,
    Operation,
    Series,
    family,
)

_CERTAIN_BITS, _ARGUMENT_BITS = 24, 44
CERTAIN, ARGUMENTS, MASK = (1 << _CERTAIN_BITS) - 1, (1 << _ARGUMENT_BITS) - 1, (1 << 63) - 1
MULTIPLIER = 0x2545F495

#: Equal on all ranks that share a series: its communicator, and a transfer's sender, receiver and
#: tag. It and `Mark` are plain tuples, since a rank pickles some for every call.
SeriesKey = tuple[str, int, int, int]
#: A series, how many ranks share it, a count of its operations, and their digest.
Mark = tuple[SeriesKey, int, int, int]


class Span(NamedTuple):
    """Operations of one series, by their counts."""

    first: int
    last: int
    #: Whose are wanted. Empty for every member's.
    ranks: tuple[int, ...] = ()


class Wanted(NamedTuple):
    """What the judge wants of each log, beside its latest marks."""

    #: The count at which it wants a digest.
    marks: Mapping[SeriesKey, int] = {}
    histories: Mapping[SeriesKey, Span] = {}


class History(NamedTuple):
    """One rank's operations in a `Span`."""

    used: Communicator
    first: int
    #: For each count from `first` on: an index into `operations`, or -1 where the log has none.
    indices: Sequence[int]
    operations: Sequence[Operation]

    def at(self, count: int) -> Operation | None:
        offset = count - self.first
        index = self.indices[offset] if 0 <= offset < len(self.indices) else -1
        return self.operations[index]._replace(sequence=count) if index >= 0 else None


class Digests(NamedTuple):
    """An observer's answer for one rank."""

    marks: Sequence[Mark]
    histories: Mapping[SeriesKey, History] = {}
    #: Some thread of the rank has been waiting for a while.
    is_waiting: bool = False
    #: The number of the `lost` wait of its `OperationLog`, or 0.
    lost: int = 0


def mark_of(rank: int, series: Series, used: Communicator, count: int, digest: int) -> Mark:
    group, role, peer, tag = series
    if role == COLLECTIVE:
        return (group, ANY, ANY, 0), len(used.members), count, digest
    return (group, rank, peer, tag) if role == SEND else (group, peer, rank, tag), 2, count, digest


def is_transfer(key: SeriesKey) -> bool:
    return key[1] != ANY


def is_compared(series: Series, used: Communicator) -> bool:
    """Whether equal counts of it stand for one operation on all of its ranks."""
    is_paired = len(used.members) > 1 if series.role == COLLECTIVE else series.peer != ANY
    return is_paired and used.exact and used.backend != CREATION


def _hash(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def argument_weight(op: str, root: int, dtype: str, nbytes: int, reduction: str) -> int:
    """It has the bits of `ARGUMENTS`. `mismatch.differ` must agree with those of `CERTAIN`."""
    kind = SEND if op == RECV else family(op)
    # Other collectives have a spelling that lets sizes differ, which only some members may use.
    size = nbytes if kind in ("all_reduce", "reduce", "broadcast") else -1
    certain = kind, root, reduction, size, dtype if reduction and size > 0 else ""
    return (_hash(certain) & CERTAIN | _hash((dtype, nbytes)) << _CERTAIN_BITS) & ARGUMENTS


def site_weight(lines: object) -> int:
    """It has only the bits above `ARGUMENTS`."""
    return _hash(lines) << _ARGUMENT_BITS & MASK


def extended(digest: int, count: int, later: int) -> int:
    """`digest` after `count` further operations, whose own digest is `later`."""
    return (digest * pow(MULTIPLIER, count, MASK + 1) + later) & MASK
