"""Where an exception came from: a lost peer, the device, a lack of memory, or the user's code."""

import contextlib
import dis
import errno
import re
from collections.abc import Collection, Iterator

from ..model.errors import PeerLost
from ..model.text import shorten

MAX_TEXT = 20_000
#: A wait on a store ran out, or the connection to one broke.
STORE_TIMEOUT = "DistStoreError"
STORE_ERRORS = (STORE_TIMEOUT, "DistNetworkError")

_LOST_PEER = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted"
    # Waits that ran out, in the words of ProcessGroupNCCL and of nccl2.
    r"|Watchdog caught collective operation timeout|NCCL operation timed out"
    r"|Work timed out during finalize|NCCL timeout (in:|when waiting)"
    # All that nccl2 tells a waiting thread of a broken connection. The logs then show who left.
    r"|NCCL operation failed"
    r"|failed to pass monitoredBarrier|^Operation timed out!|the callback: PeerLost"
)
#: These come from the same code as a lost peer, but concern only this rank's own sockets.
_LOCAL_TROUBLE = re.compile(r"server socket has failed|gloo/transport/\w+/device\.cc")
_DEVICE = re.compile(r"(?i)\b(CUDA|HIP|cuBLAS|cuDNN|cuFFT|cuSOLVER|NCCL)( \w+)? error|\[CUDA\]")
_NO_MEMORY = re.compile(
    r"(CUDA |HIP )?out of memory|can(no|')t allocate memory|bad_alloc", re.IGNORECASE
)
_RAISE = dis.opmap["RAISE_VARARGS"]
_VICTIM_MARK = "_coordinator_lost_peer"


def chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def leaves(error: BaseException) -> list[BaseException]:
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    return [leaf for member in error.exceptions for leaf in leaves(member)]


def links(error: BaseException) -> list[BaseException]:
    """Its chain, and those of a task group's members."""
    return [link for outer in chain(error) for leaf in leaves(outer) for link in chain(leaf)]


def text_of(error: BaseException) -> str:
    try:
        return shorten(str(error), MAX_TEXT)
    except Exception:
        return "<str() failed>"


def is_from_torch(error: BaseException) -> bool:
    """Whether it has a type that torch raises, and no `raise` outside torch first raised it."""
    if not isinstance(error, RuntimeError):
        return False
    if (trace := error.__traceback__) is None:
        return type(error).__module__.startswith("torch")
    while trace.tb_next:
        trace = trace.tb_next
    code = trace.tb_frame.f_code
    return code.co_code[trace.tb_lasti] != _RAISE or "/torch/" in code.co_filename


def mark_as_victim(error: BaseException) -> None:
    """For another rank's exception, whose rebuilt traceback no longer shows its origin."""
    with contextlib.suppress(AttributeError):  # A frozen dataclass.
        setattr(error, _VICTIM_MARK, True)


def lost_peer(error: BaseException, stores: Collection[str] = STORE_ERRORS) -> bool:
    """Whether it, or what it wraps, only says that a peer went away or never came.

    `stores` are the errors of a store that count, though the store may be one of the user's own.
    """
    return any(
        all(any(_says_lost_peer(each, stores) for each in _reasons(leaf)) for leaf in leaves(link))
        for link in _reasons(error)
    )


def _reasons(error: BaseException) -> Iterator[BaseException]:
    """Its chain, short of a wait on a store that it merely followed: programs poll with those."""
    for link in chain(error):
        yield link
        if link.__cause__ is None and type(link.__context__).__name__ == STORE_TIMEOUT:
            return


def _says_lost_peer(error: BaseException, stores: Collection[str]) -> bool:
    if _VICTIM_MARK in vars(error):
        return True
    if not isinstance(error, RuntimeError) or _LOCAL_TROUBLE.search(text := text_of(error)):
        return False
    if isinstance(error, PeerLost) or type(error).__name__ in stores:
        return True
    return bool(_LOST_PEER.search(text)) and is_from_torch(error)


def _reports(trouble: re.Pattern[str], error: BaseException) -> bool:
    """A library may raise torch's text anew. Further into other errors, it may quote a request."""
    find = trouble.search if is_from_torch(error) else trouble.match
    return isinstance(error, RuntimeError) and bool(find(text_of(error)))


def is_device_error(error: BaseException) -> bool:
    """After one, the process may never be able to use its GPU again."""
    return any(
        type(link).__name__ in ("AcceleratorError", "DistBackendError") or _reports(_DEVICE, link)
        for link in links(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(link, MemoryError)
        or type(link).__name__ == "OutOfMemoryError"
        or (isinstance(link, OSError) and link.errno == errno.ENOMEM)
        or _reports(_NO_MEMORY, link)
        for link in links(error)
    )
