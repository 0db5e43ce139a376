"""Where things are in a log's memory: a header, counters, totals, waits, the ring, and text.

An entry's first word is its number, and is stored last, on its own. So an entry that is half
written, also by a rank that died there, has the wrong number or none.
"""

import marshal
import struct

from ..diagnosis.operations import is_mutual

NAME = "coordinator-log"
WORD = 8

#: The header's words.
RECORDING, INCOMPLETE, MAIN_THREAD, ISSUED, COMPLETIONS, COUNTERS_USED, FAILED_AT = range(7)
#: With `custom_all_reduce="always"`: torch's all-reduces that took the backend, and the fast path.
ALL_REDUCES = 7
HEADER_WORDS = 16

#: Each is two words: the count, and where its description is in the text. Index 0 means none.
COUNTERS = 4096
#: For each counter, the seconds spent in its waits. An index is a wait's kind, plus 1 if it is not
#: on the thread that runs steps. The kind is the first byte of the entry's detail.
TOTALS, MUTUAL, ONE_SIDED = 4, 0, 2
#: Threads that can be seen to wait at once. The slot before theirs has the last wait that failed.
WAITS = 63
RING = 1024
TEXT_BYTES = 1 << 20

DETAIL_BYTES = 176
#: After the number: counter, site, sequence, thread, queue, limit, time and detail.
BODY = struct.Struct(f"=IIqQQdd{DETAIL_BYTES}s")
THREAD_WORD, TIME_WORD = 3, 6
#: After that: outcome, the number that it binds after, and time.
ENDING = struct.Struct("=qqd")
ENDING_AT = WORD + BODY.size
ENTRY = ENDING_AT + ENDING.size
#: Before each piece of text.
LENGTH = struct.Struct("=I")

COUNTERS_AT = HEADER_WORDS * WORD
TOTALS_AT = COUNTERS_AT + COUNTERS * 2 * WORD
FAILED_WAIT_AT = TOTALS_AT + COUNTERS * TOTALS * WORD
WAITS_AT = FAILED_WAIT_AT + ENTRY
RING_AT = WAITS_AT + WAITS * ENTRY
TEXT_AT = RING_AT + RING * ENTRY
SIZE = TEXT_AT + TEXT_BYTES

_LONGEST_NAME = 64


def encode_detail(
    op: str,
    root: int = -1,
    sizes: tuple[tuple[int, ...], ...] = (),
    dtypes: tuple[str, ...] = (),
    nbytes: int = -1,
    keys: tuple[str, ...] = (),
    *,
    engine: bool = False,
) -> bytes:
    """The fields of `Operation` from `op` to `keys`. Tensors and keys that don't fit are cut."""
    op = op.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    while len(detail := marshal.dumps((op, root, sizes, dtypes, nbytes, keys))) >= DETAIL_BYTES:
        sizes, dtypes = sizes[:-1], dtypes[:-1]
        keys = keys[:-1] if len(keys) != 1 else (keys[0][: len(keys[0]) * 3 // 4],)
    return bytes([MUTUAL if is_mutual(op, engine) else ONE_SIDED]) + detail
