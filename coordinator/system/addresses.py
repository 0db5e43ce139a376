"""Addresses as users write them: reading one, looking it up, and listening at it."""

import ipaddress
import re
import socket
from typing import NamedTuple

from ..model.errors import SpecError
from .network import family_of, host_and_port, own_addresses

#: torchrun's port for a static rendezvous.
STATIC_PORT = 29500
_NAME = r"(?![^:]{254})(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
_ADDRESS = re.compile(rf"(?:\[([\da-fA-F:.]+)\]|({_NAME}))(?::(\d{{1,5}}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(*self)


def parse_address(name: str, text: object, default_port: int = STATIC_PORT) -> Address:
    """Reads HOST, HOST:PORT or [IPV6]:PORT. `name` is the setting's, for the `SpecError`."""
    written = text.strip() if isinstance(text, str) else ""
    match = _ADDRESS.fullmatch(written) or _ADDRESS.fullmatch(f"[{written}]")
    if match is None or (match[1] and not _is_ipv6(match[1])) or int(match[3] or 0) > 65535:
        raise SpecError(f"{name} must be HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")
    return Address(match[1] or match[2], int(match[3] or default_port))


def _is_ipv6(text: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


def plain_ip(address: str) -> str:
    """A socket that takes both families shows an IPv4 address inside an IPv6 one."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> list[str]:
    """The numeric addresses of a host. It blocks, and raises `OSError`."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_this_host(addresses: list[str]) -> bool:
    return any(map(is_loopback, addresses)) or not own_addresses().isdisjoint(addresses)


def choose_address(wanted: str | None, seen: str) -> str:
    """The address that the user wants for this host, or else the one at which a peer has seen it.

    A host's own name often resolves to loopback, which no other host could use.
    """
    return seen if wanted is None or (is_loopback(wanted) and not is_loopback(seen)) else wanted


def listen_on(host: str, port: int) -> socket.socket:
    """A listening socket. The host "::" stands for every address of either family."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = family_of(host)
    return socket.create_server(
        (host, port), family=family, backlog=4096, dualstack_ipv6=host == "::"
    )
