"""Addresses, interfaces and TCP connections. A host's name plays no part."""

import ctypes
import errno
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Mapping

from ..model.errors import unreachable
from . import log

_SIOCGIFFLAGS, _IFF_UP = 0x8913, 1
#: `tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`.
_TCP_BYTES = struct.Struct("=120xQQ")
_libc = ctypes.PyDLL(None)  # Keeps the GIL: winning it back for each socket would take far longer.


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def host_and_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def keep_alive(sock: socket.socket, idle: int, interval: int) -> None:
    """Have the kernel probe a connection that has been silent for `idle` seconds."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)


def addresses_by_interface() -> dict[str, list[str]]:
    """By interface, IPv4 first and without link-local addresses."""
    import psutil

    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def own_addresses() -> set[str]:
    return {address for held in addresses_by_interface().values() for address in held}


def _loopback_is_down() -> bool:
    """As in a new network namespace. Binding still works, and torch then retries for minutes."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("16s24x", b"lo"))
    except OSError:
        return False
    return not struct.unpack_from("16xH", reply)[0] & _IFF_UP


def _loopback() -> str:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
    except OSError as error:
        if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # No IPv4, at least here.
            return "::1"
        raise
    return "127.0.0.1"


def choose(address: str | None, interface: str | None, env: Mapping[str, str]) -> tuple[str, str]:
    """The spec's interface, else the one that the environment gives gloo, else the host's own."""
    if _loopback_is_down():  # It carries all traffic within a host, whatever the address.
        problem = "ranks can't meet while the loopback interface is down (ip link set lo up)"
        raise unreachable(problem)
    wanted = interface or env.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not wanted and address is None:
        return _loopback(), "lo"
    known = {name: held for name, held in addresses_by_interface().items() if held}
    if wanted in known:
        return address if address in known[wanted] else known[wanted][0], wanted
    if wanted:
        source = "GroupSpec.interface" if interface else "GLOO_SOCKET_IFNAME"
        problem = f"{source} is {wanted!r}, but no such interface has an address"
    else:
        assert address is not None
        target = ipaddress.ip_address(address)
        for name, held in known.items():
            if target in map(ipaddress.ip_address, held) or (name == "lo" and target.is_loopback):
                return address, name
        problem = f"no interface has the address {target}; set GroupSpec.interface"
    listing = ", ".join(f"{name}: {held[0]}" for name, held in known.items())
    raise unreachable(f"{problem} ({listing})")


def tcp_bytes() -> int:
    """The bytes that this process's open TCP connections have sent and received."""
    total = 0
    # A `socket` object would change the descriptor's flags under its owner.
    buffer = ctypes.create_string_buffer(_TCP_BYTES.size)
    with log.ignoring("count TCP traffic", OSError):
        for name in os.listdir("/proc/self/fd"):
            size = ctypes.c_uint(_TCP_BYTES.size)
            option = int(socket.IPPROTO_TCP), int(socket.TCP_INFO)
            failed = _libc.getsockopt(int(name), *option, buffer, ctypes.byref(size))
            if not failed and size.value == _TCP_BYTES.size:
                total += sum(_TCP_BYTES.unpack(buffer.raw))
    return total
