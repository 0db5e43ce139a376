"""Tells systemd how the service is doing (sd_notify). Does nothing under any other manager."""

import asyncio
import os
import socket

from ..model.text import printable, shorten
from ..system import log


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no rank's library speaks for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        interval, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = interval.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog = int(interval) / 1e6 if watched else 0

    def tell(self, status: str, *flags: str) -> None:
        self._send(*flags, f"STATUS={shorten(printable(status))}")

    async def feed_watchdog(self) -> None:
        while self._watchdog:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog / 3)

    def _send(self, *lines: str) -> None:
        if self._address:
            with (
                log.ignoring("notify systemd", OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
