"""Proves that the hosts of a group reach each other, before any rendezvous can hang on it."""

import asyncio
import errno
import json
import os
import socket
from typing import TYPE_CHECKING, NamedTuple

from ...model.errors import Diagnosis, unreachable
from ...protocol.messages import Identity, Setup
from ...system.network import family_of, host_and_port
from ...wire.auth import listen

if TYPE_CHECKING:
    from torch.distributed import Store

_PREFIX = "coordinator/reach"
_AT_ONCE = 128
_PAIRS_SHOWN = 3
_ADVICE = (
    "Ranks listen on ports that the kernel picks, so allow all TCP between the group's hosts, "
    "or choose another network with GroupSpec(interface=...)"
)


class _End(NamedTuple):
    rank: int
    host: str
    address: str
    port: int


def check_store(identity: Identity, setup: Setup) -> None:
    """Connect plainly first, because torch's client retries in silence until its timeout."""
    (reason,) = _probe([setup.store], setup)
    if reason:
        raise unreachable(
            f"{identity.host} ({identity.address}) can't reach the store on the group's first "
            f"host, at {host_and_port(*setup.store)}: {reason}. {_ADVICE}",
            (identity.rank,),
        )


def check_hosts(identity: Identity, setup: Setup, store: "Store") -> None:
    """The first rank of each host dials every other host. The first host gives the verdict.

    Nobody stops listening or raises until all have dialled. A host that left early, or died, would
    otherwise look like a firewall to the rest.
    """
    if identity.local_rank:
        return
    index, count = identity.host_index, setup.hosts
    listener, _ = listen(identity.address)  # The kernel completes handshakes without an accept.
    with listener:
        own = _End(identity.rank, identity.host, identity.address, listener.getsockname()[1])
        store.set(f"{_PREFIX}/end/{index}", json.dumps(own))
        ends = [_End(*json.loads(end)) for end in _gather(store, "end", count)]
        reasons = _probe([(end.address, end.port) for end in ends], setup)
        failed = [(other, reason) for other, reason in enumerate(reasons) if reason]
        store.set(f"{_PREFIX}/failed/{index}", json.dumps(failed))
        reports = _gather(store, "failed", count)
    blocked = [
        (ends[source], ends[target], reason)
        for source, report in enumerate(reports)
        for target, reason in json.loads(report)
    ]
    if blocked and index == 0:
        raise _diagnose(blocked)


def _gather(store: "Store", topic: str, count: int) -> list[bytes]:
    return store.multi_get([f"{_PREFIX}/{topic}/{index}" for index in range(count)])


def _diagnose(blocked: list[tuple[_End, _End, str]]) -> Diagnosis:
    lines = [
        f"{source.host} ({source.address}) can't reach {target.host} at "
        f"{host_and_port(target.address, target.port)}: {reason}"
        for source, target, reason in blocked[:_PAIRS_SHOWN]
    ]
    if len(blocked) > _PAIRS_SHOWN:
        lines.append(f"and {len(blocked) - _PAIRS_SHOWN} more")
    # A host that is in every blocked pair is the culprit; a single pair gives both its ends.
    pairs = [{source.rank, target.rank} for source, target, _ in blocked]
    ranks = set.intersection(*pairs) or set.union(*pairs)
    return unreachable(f"{'; '.join(lines)}. {_ADVICE}", sorted(ranks))


def _probe(targets: list[tuple[str, int]], setup: Setup) -> list[str]:
    """For each target, why it can't be reached; empty if it can."""
    # Long enough for a lost SYN to be sent again, and far below a phase's limit.
    limit = min(max(setup.settings.spec.timeouts.heartbeat, 2), 10)

    async def probe_all() -> list[str]:
        turns = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(_connect(target, limit, turns) for target in targets))

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.get_loop().run_until_complete(probe_all())


async def _connect(target: tuple[str, int], limit: float, turns: asyncio.Semaphore) -> str:
    async with turns:
        with socket.socket(family_of(target[0])) as sock:
            sock.setblocking(False)
            try:
                async with asyncio.timeout(limit):
                    await asyncio.get_running_loop().sock_connect(sock, target)
            except TimeoutError:
                # If this process was stopped meanwhile, the kernel has still connected.
                connected = sock.connect_ex(target) in (0, errno.EISCONN)
                return "" if connected else f"no answer in {limit:g} s"
            except OSError as error:
                return os.strerror(error.errno).lower() if error.errno else str(error)
            return ""
