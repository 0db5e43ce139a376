"""Where things are in a log's memory: a header, counters, waits, the ring, history and text.

An entry's first word is its number, and is stored last, on its own. So an entry that is half
written, also by a rank that died there, has the wrong number or none.

A page takes memory only once it is written, so room that a job does not use costs nothing.
"""

import marshal
import struct
from functools import lru_cache
from typing import Any

from ..diagnosis.digests import argument_weight
from ..diagnosis.operations import is_mutual

NAME = "coordinator-log"
WORD = 8

#: The header's words.
RECORDING, INCOMPLETE, MAIN_THREAD, ISSUED, COMPLETIONS, COUNTERS_USED, FAILED_AT = range(7)
#: With `custom_all_reduce="always"`: torch's all-reduces that took the backend, and the fast path.
ALL_REDUCES = 7
WAITS_USED, FORGETFUL = 9, 10
HEADER_WORDS = 16

#: Slot 0 takes the stores of all that is not counted.
COUNTERS = 16384
#: A counter's words. Its id is stored last and cleared first, and is 0 in a free slot.
COUNT, WEIGHT, DESCRIPTION, ID = range(4)
COUNTER_WORDS = 4
#: Only a pool has a weight. A group's counter of collectives has 1 there once the group is gone.
DESTROYED = WEIGHT
#: An entry names its counter by id. The entry of a pool has its own tag in the bits above that.
TAG_SHIFT = 32
#: For each counter, the seconds spent in its waits. An index is a wait's kind, plus 1 if it is not
#: on the thread that runs steps. The kind is the first byte of the entry's detail.
TOTALS, MUTUAL, ONE_SIDED = 4, 0, 2
#: Threads that can be seen to wait at once. The two slots before theirs have waits that failed.
WAITS = 4096
RING = 1024
DESCRIPTION_BYTES, SITE_BYTES = 8 << 20, 4 << 20

#: For each counter: the operations that its backend has accepted, their digest, and a check.
MARK = struct.Struct("=qqq")
#: An accepted operation: its counter's id and count, the digest then, its site, and its detail's
#: number. That comes last, and is 0 while the record is half written.
RECORD = struct.Struct("=qqqII")
HISTORY = 1 << 17
#: The different details that the history can refer to.
DETAILS = 8192

DETAIL_BYTES = 192
#: A detail begins with the kind of its wait, and its weight in a digest.
DETAIL_HEAD = struct.Struct("=Bq")
#: A detail, between two copies of its number.
NUMBERED_DETAIL = struct.Struct(f"=I{DETAIL_BYTES}sI")
#: After the number: counter, site, sequence, thread, queue, limit, time and detail.
BODY = struct.Struct(f"=qqqQQdd{DETAIL_BYTES}s")
THREAD_WORD, TIME_WORD = 4, 7
#: After that: outcome, the number that it binds after, time, and the queue that it binds.
ENDING = struct.Struct("=qqdQ")
ENDING_AT = WORD + BODY.size
ENTRY = ENDING_AT + ENDING.size
#: Before each piece of text.
LENGTH = struct.Struct("=I")

COUNTERS_AT = HEADER_WORDS * WORD
TOTALS_AT = COUNTERS_AT + COUNTERS * COUNTER_WORDS * WORD
MARKS_AT = TOTALS_AT + COUNTERS * TOTALS * WORD
LOST_WAIT_AT = MARKS_AT + COUNTERS * MARK.size
FAILED_WAIT_AT = LOST_WAIT_AT + ENTRY
WAITS_AT = FAILED_WAIT_AT + ENTRY
RING_AT = WAITS_AT + WAITS * ENTRY
HISTORY_AT = RING_AT + RING * ENTRY
DETAILS_AT = HISTORY_AT + HISTORY * RECORD.size
DESCRIPTIONS_AT = DETAILS_AT + DETAILS * NUMBERED_DETAIL.size
SITES_AT = DESCRIPTIONS_AT + DESCRIPTION_BYTES
SIZE = SITES_AT + SITE_BYTES

_LONGEST_NAME = 64


def encode_detail(
    op: str,
    root: int = -1,
    sizes: tuple[tuple[int, ...], ...] = (),
    dtypes: tuple[str, ...] = (),
    nbytes: int = -1,
    keys: tuple[str, ...] = (),
    reduction: str = "",
    *,
    engine: bool = False,
) -> bytes:
    """The fields of `Operation` from `op` to `reduction`, less tensors and keys that don't fit."""
    op = op.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    weight = argument_weight(op, root, dtypes[0] if dtypes else "", nbytes, reduction)
    head = DETAIL_HEAD.pack(MUTUAL if is_mutual(op, engine) else ONE_SIDED, weight)
    while True:
        detail = head + marshal.dumps((op, root, sizes, dtypes, nbytes, keys, reduction))
        if len(detail) <= DETAIL_BYTES:
            return detail
        sizes, dtypes = sizes[:-1], dtypes[:-1]
        keys = keys[:-1] if len(keys) != 1 else (keys[0][: len(keys[0]) * 3 // 4],)


@lru_cache(1024)
def decode_detail(detail: bytes) -> Any:
    return marshal.loads(detail[DETAIL_HEAD.size :])


def weight_of(detail: bytes) -> int:
    return int(DETAIL_HEAD.unpack_from(detail)[1])
