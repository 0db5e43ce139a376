"""One group's share of the nodes: which ranks each runs, and an agent on each."""

import asyncio
import dataclasses
import itertools
import socket
from collections.abc import Callable, Sequence
from functools import partial

from ...model.errors import Diagnosis, GroupError, SpecError, unplaceable, unreachable
from ...model.spec import GroupSpec
from ...protocol.commands import Emit
from ...system.addresses import is_loopback
from ...system.executors import call_soon
from ...system.network import own_addresses
from ..agents import AnyAgent, local_host
from ..base import Host, Launcher, Lease
from . import messages as m
from .coordinating import CoordinatingNode
from .server import JoinedNode, JoinServer

_ids = itertools.count()


def share_ranks(spec: GroupSpec, wishes: Sequence[int | None]) -> list[tuple[int, ...]]:
    """Consecutive ranks for the caller's node and then for each other, which may have a wish.

    The nodes without one share the rest evenly. The caller's has the driver rank.
    """
    counts = [None, *wishes]
    left = spec.world_size - sum(filter(None, counts))
    if left < 1:
        raise unplaceable(
            f"the other nodes' --nproc-per-node add up to {spec.world_size - left}, which leaves "
            f"the caller's node none of the {spec.world_size} ranks"
        )
    each, extra = divmod(left, counts.count(None))
    shares = (each + (turn < extra) for turn in itertools.count())
    own, *others = (count or next(shares) for count in counts)
    starts = list(itertools.accumulate(others, initial=0))
    driver = spec.driver_rank or 0
    if (start := next((at for at in starts if at <= driver < at + own), None)) is None:
        raise unplaceable(
            f"driver_rank {driver} can't be among the caller's {own} ranks", (driver,)
        )
    ours = range(start, start + own)
    rest = (rank for rank in range(spec.world_size) if rank not in ours)
    return [tuple(ours), *(tuple(itertools.islice(rest, count)) for count in others)]


class HostsLease(Lease):
    def __init__(self, launcher: Launcher, node: CoordinatingNode, spec: GroupSpec) -> None:
        self._launcher, self._node, self._spec, self._id = launcher, node, spec, next(_ids)
        self._seating = node.seating
        self._server: JoinServer | None = None
        self._agent: AnyAgent | None = None
        self._requests: dict[JoinedNode, m.Open] = {}

    async def acquire(self, waiting: Callable[[str], None]) -> None:
        try:
            self._launcher.__enter__()
        except SpecError as error:
            raise unplaceable(str(error)) from None
        self._server = server = self._node.server
        assert server
        self._agent, self.master_port = self._node.agents.take(), server.port
        outward = (each for each in own_addresses() if not is_loopback(each))
        self.master_hosts = (self._node.address.host, *outward)
        self._seating = self._seating or await self._node.seat(waiting)
        assert self._seating
        server.notifiers[self._id] = partial(call_soon, asyncio.get_running_loop(), self.notify)
        (nodes, attempt, address, runs_ranks), limits = self._seating, self._spec.timeouts
        shares = share_ranks(self._spec, [node.join.ranks for node in nodes[not runs_ranks :]])
        own = shares.pop(0) if runs_ranks else ()
        self._requests = {
            node: m.Open(
                self._id, ranks, attempt, limits.heartbeat, limits.grace, server.outlives_nodes
            )
            for node, ranks in zip(nodes, shares, strict=True)
            if ranks
        }
        if idle := ", ".join(str(node) for node in nodes if node not in self._requests):
            self.notify(f"no rank is left for {idle}")
        opened = await server.run(server.open(self._requests))
        hosts = [dataclasses.replace(local_host(self._agent, own, address), node=0)] if own else []
        for node, (_, endpoint, salt) in opened.items():
            # A node that came over loopback is on our host, which the others know by our address.
            there = address if is_loopback(str(endpoint[0])) else str(endpoint[0])
            secret, ranks = server.token.derive(salt), self._requests[node].ranks
            hosts.append(Host(node.host, endpoint, secret, ranks, {}, None, (), there, node.seat))
        self.hosts = sorted(hosts, key=lambda host: host.ranks)

    def overdue(self) -> Diagnosis | None:
        if self._server is None or self.hosts:
            return None
        if self._seating is None:
            roster = self._server.roster
            summary = f"{roster.describe_missing()} did not join"
            advice = f"Each other node must run `coordinator join HOST:{self._server.port}`"
            return unplaceable(
                "\n".join([summary, *roster.describe_others(socket.gethostname()), advice])
            )
        silent = [node for node in self._requests if not node.leases.get(self._id)]
        ranks = [rank for node in silent for rank in self._requests[node].ranks]
        return unreachable(f"{', '.join(map(str, silent))} joined, but does not answer", ranks)

    async def watch(self) -> None:
        assert self._server
        await self._server.run(self._server.watch(self._requests))

    def observe(self, news: Emit | GroupError) -> None:
        if self._server is None:
            return
        if isinstance(news, GroupError) and self.standby:
            self._server.broadcast(m.News(f"a standby has failed: {news.summary}"))
        elif isinstance(news, GroupError):
            self._server.broadcast(m.Failure(news.to_dict()))
        elif news.kind in ("notice", "straggler", "takeover", "replaced") or (
            news.kind == "waiting" and news.phase != "launch"
        ):
            self._server.broadcast(m.News(news.message, news.details))

    async def release(self, *, failed: bool, broken: Sequence[Host]) -> Sequence[int]:
        if (server := self._server) is None:
            return ()
        server.notifiers.pop(self._id, None)
        # Until there are hosts, no agent has been told of this group, or will report its end.
        sound = {host.ranks for host in self.hosts if host not in broken}
        verdicts = {node: asked.ranks not in sound for node, asked in self._requests.items()}
        own_is_broken = any(host.node == 0 for host in broken)
        survivors = []
        try:
            survivors = await server.run(server.release(self._id, verdicts))
        finally:
            survivors += self._node.agents.give_back(self._agent, broken=own_is_broken)
            if not self.standby:
                self._node.failed = failed
            self._launcher.__exit__()
        return survivors
