"""Watches Ray's head, which a running group otherwise never talks to.

Without its head, Ray ends every node and the caller too after a minute. An error while the caller
can still act on it is the better outcome.
"""

import asyncio
import errno
import ipaddress
import math
import socket
from concurrent.futures import Future

import anyio

from ...model.errors import unreachable
from ...system import log
from ...system.executors import run_in_thread
from ...system.network import family_of
from .address import explain, split_address

#: Failures are counted rather than timed, so that a caller that was stopped costs only one.
_FAILED_PROBES = 4
_OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


async def watch_head(address: str, heartbeat: float) -> None:
    """Raises once nothing has accepted connections at `address` for most of `heartbeat`."""
    if math.isinf(heartbeat):
        return
    interval, failures = heartbeat / (_FAILED_PROBES + 1), 0
    head = _Head(address)
    await anyio.sleep(interval)
    while True:
        reason: str | None = "no answer"
        with anyio.move_on_after(interval):
            reason = await head.probe()
            await anyio.sleep_forever()
        failures = failures + 1 if reason else 0
        if failures == _FAILED_PROBES:
            raise unreachable(f"Ray's head at {address} is gone: {reason}")


class _Head:
    """Probes where the head was last found, since a name server's trouble is not the head's."""

    def __init__(self, address: str) -> None:
        self._given = split_address(address)
        self._found: tuple[str, int] | None = None
        self._search: Future[None] | None = None
        try:
            ipaddress.ip_address(self._given[0])
        except ValueError:
            self._look_for_it()
        else:
            self._found = self._given

    async def probe(self) -> str | None:
        """Why it did not accept a connection, if it did not."""
        reached = False
        try:
            if (target := self._found) is None:
                return None
            with socket.socket(family_of(target[0])) as sock:
                sock.setblocking(False)
                await asyncio.get_running_loop().sock_connect(sock, target)
            reached = True
        except OSError as error:
            return None if error.errno in _OUR_OWN_TROUBLE else explain(error)
        finally:
            if not reached and self._found != self._given:  # It may have restarted elsewhere.
                self._look_for_it()
        return None

    def _look_for_it(self) -> None:
        def search() -> None:
            quietly = log.ignoring("find Ray's head", OSError)
            with quietly, socket.create_connection(self._given, 3) as sock:
                self._found = sock.getpeername()[:2]

        if self._search is None or self._search.done():
            self._search = run_in_thread("ray", search)
