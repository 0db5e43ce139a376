"""Changes to the state of the process, or of a thread."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

#: The index of `retry`, the number of attempts, in `struct __res_state` of <resolv.h>.
_ATTEMPTS = 1


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Python 3.11 can deadlock if it collects garbage inside `sys._current_frames` or its twin."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def search_first(folders: Sequence[str]) -> None:
    sys.path[:] = dict.fromkeys([*folders, *sys.path])


def _apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable. Afterwards it puts back each one that nobody has changed again."""
    before = {name: os.environ.get(name) for name in changes}
    _apply(changes)
    try:
        yield
    finally:
        _apply({n: old for n, old in before.items() if os.environ.get(n) == changes[n]})


@contextlib.contextmanager
def no_dns() -> Iterator[None]:
    """With glibc, lookups on this thread fail at once instead of asking a server.

    torch looks up a name for every store connection, only for its log, and in a form that
    /etc/hosts does not answer. Each lost query would stall a start for five seconds.
    """
    libc = ctypes.CDLL(None)
    initialise, locate = (getattr(libc, name, None) for name in ("__res_init", "__res_state"))
    if not initialise or not locate or initialise():
        yield
        return
    locate.restype = ctypes.POINTER(ctypes.c_int)
    state = locate()
    attempts, state[_ATTEMPTS] = state[_ATTEMPTS], 0
    try:
        yield
    finally:
        state[_ATTEMPTS] = attempts
