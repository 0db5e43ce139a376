"""Knows the waits of healthy jobs that are not worth a reminder. It does no I/O.

Stacks decide only whether to remind the user here, and never a verdict.
"""

from ...diagnosis import stacks
from ...diagnosis.evidence import Evidence
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.operations import FROM_ROOT, family

#: The files and functions in which a program waits for its next piece of work.
_LISTENING = (
    ("/selectors.py", "select"),
    ("/socket.py", "accept"),
    ("/queue.py", "get"),
    ("/multiprocessing/queues.py", "get"),
    ("/zmq/sugar/poll.py", "poll"),
)
#: torch is in one of these files while it compiles, and not while it runs what it has compiled.
_COMPILING = (
    *("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py"),
    *("/torch/_inductor/codecache.py", "/torch/_inductor/async_compile.py"),
    *("/torch/_inductor/cpp_builder.py", "/torch/utils/cpp_extension.py"),
)


def compiles(seen: Evidence) -> bool:
    """Ranks often do so in turn, for a lock on the cache or because one has found it warm."""
    return any(frame.file.endswith(_COMPILING) for frame in seen.stack)


def _listens(seen: Evidence) -> bool:
    """A loader waits on a queue too, but from within torch."""
    inner = seen.stack[-4:]
    return not any(map(stacks.is_torch, seen.stack[-8:])) and any(
        frame.file.endswith(file) and frame.function == function
        for frame in inner
        for file, function in _LISTENING
    )


def waits_for_requests(waits: Waits) -> bool:
    """Whether all that wait do so for a broadcast, from a rank that listens for work.

    Many servers are idle in that way.
    """
    waiting = {rank: wait for rank in waits.evidence if (wait := waits.of(rank))}
    if not all(family(wait.operation.op) in FROM_ROOT for wait in waiting.values()):
        return False
    roots = waits.awaited(waiting) - waiting.keys()
    return bool(roots) and all(r in waits.evidence and _listens(waits.evidence[r]) for r in roots)
