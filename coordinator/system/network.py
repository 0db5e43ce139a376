"""Chooses the address and interface that a host's ranks use. A host's name plays no part."""

import errno
import fcntl
import ipaddress
import socket
import struct

from ..model.errors import Diagnosis, FailureKind
from ..protocol.messages import Launch

_SIOCGIFFLAGS, _IFF_UP = 0x8913, 1


def _addresses() -> dict[str, list[str]]:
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
        if error.errno in (
            errno.EAFNOSUPPORT,
            errno.EADDRNOTAVAIL,
        ):  # No IPv4 at all, or none on loopback.
            return "::1"
        raise
    return "127.0.0.1"


def choose(launch: Launch) -> tuple[str, str]:
    """The spec's interface, else the one that the environment gives gloo, else the host's own."""
    if _loopback_is_down():  # It carries all traffic within a host, whatever the address.
        problem = "ranks can't meet while the loopback interface is down (ip link set lo up)"
        raise Diagnosis(problem, FailureKind.UNREACHABLE)
    env = {**launch.environ, **launch.slots[0].env}
    wanted = launch.interface or env.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if not wanted and launch.address is None:
        return _loopback(), "lo"
    known = {name: held for name, held in _addresses().items() if held}
    if wanted in known:
        return launch.address if launch.address in known[wanted] else known[wanted][0], wanted
    if wanted:
        source = "GroupSpec.interface" if launch.interface else "GLOO_SOCKET_IFNAME"
        problem = f"{source} is {wanted!r}, but no such interface has an address"
    else:
        assert launch.address is not None
        target = ipaddress.ip_address(launch.address)
        for name, held in known.items():
            if target in map(ipaddress.ip_address, held) or (name == "lo" and target.is_loopback):
                return launch.address, name
        problem = f"no interface has the address {target}; set GroupSpec.interface"
    listing = ", ".join(f"{name}: {held[0]}" for name, held in known.items())
    raise Diagnosis(f"{problem} ({listing})", FailureKind.UNREACHABLE)
