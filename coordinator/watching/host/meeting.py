"""How a job's observers agree on a judge: the first to write its contact at the job's store wins.

An observer has no torch, which would take ten times its memory. So it speaks the one request of
torch's TCP store that it needs. Beside a file store it uses a file of its own.
"""

import asyncio
import contextlib
import fcntl
import ipaddress
import os
import socket
import struct

import msgspec

from ...system.executors import in_thread
from ...system.network import addresses_by_interface
from ..messages import Contact, StoreAddress

_KEY = b"/coordinator/judge"
#: From `TCPStoreBackend.hpp`.
_VALIDATE, _COMPARE_SET, _MAGIC = 0, 2, 0x3C85F7CE
_LENGTH = struct.Struct("=Q")
_LONGEST, _LIMIT = 1024, 5.0
_SUFFIX = ".coordinator"
#: An address for documentation. No packet is sent to it; it only picks the default route.
_ANYWHERE = "192.0.2.1", 9


class MeetingPoint:
    def __init__(self, store: StoreAddress, port: int, token: str) -> None:
        """`port` and `token` are those of this observer."""
        self._store, self._own = store, Contact("", port, token)
        self._last_read = b""

    async def propose(self, *, replacing: bool = False) -> Contact | None:
        """Offers this observer as the judge, and returns the other that is, or None.

        With `replacing`, the one that was last returned is gone. Raises `OSError`.
        """
        stale = self._last_read if replacing else b""
        swap = self._swap_in_file if self._store.path else self._swap_in_store
        async with asyncio.timeout(_LIMIT):
            self._last_read = await swap(stale)
        try:
            found = msgspec.json.decode(self._last_read, type=Contact)
        except (msgspec.DecodeError, UnicodeError):
            found = Contact("", 0, "")  # Nobody answers there, so it will be replaced.
        if found.token == self._own.token:
            return None
        return found._replace(address=found.address or self._store.host or "localhost")

    def close(self) -> None:
        """Removes the file, if it has this observer's contact."""
        path = self._store.path + _SUFFIX
        if self._store.path and self._own.token.encode() in self._last_read:
            self._last_read = b""
            with contextlib.suppress(OSError):  # The job has removed the folder.
                os.unlink(path)

    def _written(self, address: str) -> bytes:
        """Without an address, readers take the store's: this host reaches that by loopback."""
        is_loopback = ipaddress.ip_address(address).is_loopback
        return msgspec.json.encode(self._own._replace(address="" if is_loopback else address))

    async def _swap_in_store(self, stale: bytes) -> bytes:
        reader, writer = await asyncio.open_connection(self._store.host, self._store.port)
        with contextlib.closing(writer):
            own = self._written(writer.get_extra_info("sockname")[0])
            writer.write(struct.pack("=BIB", _VALIDATE, _MAGIC, _COMPARE_SET))
            writer.writelines(_LENGTH.pack(len(part)) + part for part in (_KEY, stale, own))
            try:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                if length > _LONGEST:
                    raise EOFError
                return await reader.readexactly(length)
            except EOFError:
                raise ConnectionError("the store has not answered as torch's does") from None

    async def _swap_in_file(self, stale: bytes) -> bytes:
        def swap() -> bytes:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(self._store.path + _SUFFIX, flags, 0o600), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if (found := file.read(_LONGEST)) not in (stale, b""):
                    return found
                file.seek(0)
                file.write(own := self._written(_own_address()))
                file.truncate()
                return own

        return await in_thread("meeting", swap)


def _own_address() -> str:
    """The address of the interface that gloo was given, or else of the first that leads out."""
    held = addresses_by_interface()
    wanted = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if held.get(wanted):
        return held[wanted][0]
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:  # No route.
        sock.connect(_ANYWHERE)
        return str(sock.getsockname()[0])
    return next((each[0] for name, each in held.items() if each and name != "lo"), "127.0.0.1")
