"""Keeps DNS out of a connection to the store.

torch looks up a name for every store connection, only for its log, and in a form that /etc/hosts
does not answer. Each lost query then stalls a start for five seconds.
"""

import contextlib
import ctypes
from collections.abc import Iterator

#: The index of `retry`, the number of attempts, in `struct __res_state` of <resolv.h>.
_ATTEMPTS = 1


@contextlib.contextmanager
def no_dns() -> Iterator[None]:
    """With glibc, lookups on this thread fail at once instead of asking a server."""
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
