"""Where the coordinating node listens, and which node that is."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from ...model.errors import SpecError
from ...system.network import family_of, host_and_port, own_addresses

#: torchrun's, for a static rendezvous.
DEFAULT_PORT = 29500
_ADDRESS = re.compile(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?")


class JoinAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(*self)


def parse_address(name: str, text: object, default_port: int = DEFAULT_PORT) -> JoinAddress:
    """`name` is the setting's, for the `SpecError`."""
    written = text.strip() if isinstance(text, str) else ""
    match = _ADDRESS.fullmatch(written) or _ADDRESS.fullmatch(f"[{written}]")
    labels = match[2].removesuffix(".").split(".") if match and match[2] else ()
    is_host = all(0 < len(each) < 64 for each in labels) if labels else match and _is_ipv6(match[1])
    if not (match and is_host and int(match[3] or 0) <= 65535):
        raise SpecError(f"{name} must be HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")
    return JoinAddress(match[1] or match[2], int(match[3] or default_port))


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
    """Blocks, and raises `OSError`."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_this_host(addresses: list[str]) -> bool:
    return any(map(is_loopback, addresses)) or not own_addresses().isdisjoint(addresses)


def listen_at(address: JoinAddress) -> socket.socket:
    """On every interface, unless `address` is loopback. Raises `OSError`.

    The node's own name may resolve to loopback, resolve only later, or be a forwarded address.
    """
    both = not is_loopback(address.host) and socket.has_dualstack_ipv6()
    host = "::" if both else "0.0.0.0"
    if is_loopback(address.host):
        host = address.host.replace("localhost", "127.0.0.1")
    where = host, address.port
    return socket.create_server(where, family=family_of(host), backlog=4096, dualstack_ipv6=both)


def cannot_listen(address: JoinAddress, error: OSError) -> SpecError:
    reason = os.strerror(error.errno or 0)
    return SpecError(
        f"can't listen for nodes at {address}: {reason}. Another job may have that port, or "
        "another node here is node 0 too"
    )
