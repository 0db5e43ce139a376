"""Watches Ray's head, which a running group otherwise never talks to.

Without its head, Ray ends every node and the caller too after a minute. An error while the caller
can still act on it is the better outcome.
"""

import asyncio
import errno
import math
import socket

import anyio

from ...protocol.errors import Diagnosis, FailureKind
from .address import explain, split_address

#: Failures are counted rather than timed, so that a caller that was stopped costs only one.
_STRIKES = 4
_OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


async def watch_head(address: str, heartbeat: float) -> None:
    """Raises once nothing has accepted connections at `address` for most of `heartbeat`."""
    if math.isinf(heartbeat):
        return
    interval, strikes = heartbeat / (_STRIKES + 1), 0
    await anyio.sleep(interval)
    while True:
        reason: str | None = "no answer"
        with anyio.move_on_after(interval):
            reason = await _knock(address)
            await anyio.sleep_forever()
        strikes = strikes + 1 if reason else 0
        if strikes == _STRIKES:
            raise Diagnosis(f"Ray's head at {address} is gone: {reason}", FailureKind.UNREACHABLE)


async def _knock(address: str) -> str | None:
    target = split_address(address)
    try:
        with socket.socket(socket.AF_INET6 if ":" in target[0] else socket.AF_INET) as sock:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, target)
    except OSError as error:
        return None if error.errno in _OUR_OWN_TROUBLE else explain(error)
    return None
