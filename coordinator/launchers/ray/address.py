"""Addresses: the cluster's, and the one at which a node can be reached."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Sequence

from ...model.errors import SpecError
from ...system.addresses import Address, is_loopback, parse_address, resolve
from ...system.network import family_of

_RESOLVE_LIMIT = 30.0
#: How an HTTP/2 client opens, and the type of the frame that a server must answer with.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS = b"\x04"


def check_address(address: object) -> None:
    if address not in (None, "auto", "local") and (mistake := why_not_an_address(address)):
        raise SpecError(
            f"address must be 'host:port', 'auto' or 'local', not {address!r}: {mistake}"
        )


def why_not_an_address(address: object) -> str | None:
    """Why this can't be where a head is, if it can't."""
    text = address if isinstance(address, str) else ""
    if text.startswith("ray://"):
        return (
            "Ray Client is not supported. The caller dials each node itself, so run it on a node "
            "of the cluster, for example with `ray job submit`"
        )
    if text.startswith(("http://", "https://")):
        return "a URL names Ray's dashboard, which takes jobs. The head's usual port is 6379"
    try:
        split_address(text)
    except ValueError:
        return "the head's usual port is 6379"
    return None


def split_address(address: str) -> Address:
    """The host and port of a head. Raises `ValueError` unless the text has both and no more."""
    with contextlib.suppress(SpecError):  # The caller has its own words for that.
        found = parse_address("address", address, default_port=0)
        if found.port and address == address.strip():
            return found
    raise ValueError(address)


def why_no_head(address: str, limit: float = 3.0) -> str | None:
    """What is wrong at `address`, if anything. Ray would retry for minutes instead of saying."""
    try:
        with socket.create_connection(split_address(address), limit) as sock:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return None
            sock.sendall(_PREFACE, socket.MSG_NOSIGNAL)
            with sock.makefile("rb") as answer:
                is_grpc = answer.read(4)[3:] == _SETTINGS
    except OSError as error:
        return explain(error)
    return None if is_grpc else "what listens there is not Ray's head (its usual port is 6379)"


def explain(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    return (os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)).lower()


def same_endpoint(first: str, second: str) -> bool:
    """Whether two addresses name one server. Ray takes loopback to mean this host."""
    (host, port), (other, other_port) = split_address(first), split_address(second)
    ours, theirs = set(_resolve(host)), set(_resolve(other))
    both_here = any(map(_is_ours, ours)) and any(map(_is_ours, theirs))
    return port == other_port and (both_here or bool(ours & theirs))


def routable_address(own: str, others: Sequence[str]) -> str:
    """The address of this node that `others` can reach. `own` is what Ray calls the node.

    Ray's traffic proves a literal address. A name may resolve late, or to loopback, and then the
    routing table knows better.
    """
    deadline = time.monotonic() + _RESOLVE_LIMIT
    while True:
        mine = [address for address in _resolve(own) if _is_ours(address)]
        for address in _candidates(mine, others):
            if not is_loopback(address):
                return address
        if mine and all(map(_resolve, others)):
            return mine[0]  # The whole cluster is on loopback.
        if time.monotonic() > deadline:
            names = ", ".join(dict.fromkeys([own, *others]))
            raise OSError(f"none of {names} led to an address of this node in {_RESOLVE_LIMIT:g} s")
        time.sleep(0.2)


def _candidates(mine: list[str], others: Sequence[str]) -> Iterator[str]:
    yield from mine
    for other in others:
        for target in _resolve(other):
            # Connecting a datagram socket only consults the routing table.
            with contextlib.suppress(OSError), _datagrams(target) as sock:  # No route.
                sock.connect((target, 9))
                yield sock.getsockname()[0]


def _resolve(name: str) -> list[str]:
    try:
        return resolve(name)
    except OSError:
        return []


def _datagrams(address: str) -> socket.socket:
    return socket.socket(family_of(address), socket.SOCK_DGRAM)


def _is_ours(address: str) -> bool:
    try:
        with _datagrams(address) as sock:
            sock.bind((address, 0))
    except OSError:
        return False
    return True
