"""Tells the group's own store from one on another host that has the same port."""

import functools
import socket
from collections.abc import Iterable

import torch.distributed as dist

from ...probe.record.stores import THIS_HOST, without_prefixes
from ...protocol.messages import Address, Identity
from ...system import log
from ...system.network import own_addresses


class OurStore:
    """torchrun's store listens on every interface, so a script may use any name of its host."""

    def __init__(self, address: Address, identity: Identity) -> None:
        self.address, self._identity = address, identity
        self.is_meant_by = functools.cache(self._is_meant_by)  # It may have to resolve names.

    def _is_meant_by(self, host: str, port: int) -> bool:
        """The port that the user gave for the store means ours too, wherever that listens."""
        if (host, port) == self.address:
            return True
        if port not in (self.address[1], self._identity.master_port):
            return False
        names = self._names(port)
        return host in names or not _resolve([host]).isdisjoint(_resolve(names))

    def serves(self, store: object) -> bool:
        """Whether `store` is a client of ours, under whatever prefixes."""
        client = without_prefixes(store)
        if not isinstance(client, dist.TCPStore) or client.port != self.address[1]:
            return False
        return self.is_meant_by(client.host, client.port)

    def _names(self, port: int) -> set[str]:
        names = {self.address[0]}
        if port == self._identity.master_port:
            names.update(self._identity.master_hosts)
        own = {*THIS_HOST, *own_addresses()}
        return names | own | {socket.gethostname()} if self.address[0] in own else names


def _resolve(names: Iterable[str]) -> set[str]:
    """The addresses of those that have any."""
    addresses: set[str] = set()
    for name in names:
        with log.ignoring(f"resolve {name}", OSError, UnicodeError):
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            addresses.update(str(entry[4][0]) for entry in found)
    return addresses
