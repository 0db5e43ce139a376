"""The node that listens for the others: its own agents, its server, and the others' exit."""

import asyncio
import math
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...system.addresses import Address, choose_address, is_loopback
from ...system.executors import call_soon
from ..agents import AgentPool
from . import slurm
from .roster import NodeCount, Roster
from .server import JoinedNode, JoinServer
from .token import JoinToken, find_token


class Seating(NamedTuple):
    """The other nodes of one group, in order."""

    nodes: list[JoinedNode]
    attempt: int
    #: The address at which they reach this node.
    address: str | None
    #: Otherwise this node only coordinates, and the first of `nodes` has its ranks.
    runs_ranks: bool = True


@dataclass(eq=False)
class CoordinatingNode:
    """What stands behind a `Hosts` launcher. Its leases share it with the command that made it."""

    address: Address
    count: NodeCount
    job_id: str
    token_file: str | os.PathLike[str] | None
    agents: AgentPool
    server: JoinServer | None = None
    #: The next group's nodes, from a caller that must know them before it knows the group's size.
    seating: Seating | None = None
    #: Set before `serve` by a command that acts on the other nodes' signals for the whole job.
    on_signal: Callable[[int, str], object] | None = None
    #: The other nodes exit with the last group, unless a command will call `end` with its status.
    ends_with_group: bool = True
    #: Whether the last group has failed, or the block that held the launcher.
    failed: bool = False
    #: In place of the one that `token_file` leads to.
    token: JoinToken | None = None

    def serve(
        self, listener: socket.socket, count: NodeCount | None = None, *, runs_script: bool = False
    ) -> JoinServer:
        """Admits nodes at the socket, which it takes over. A script's ranks get our stdin."""
        count = count or self.count
        self.agents.stdin, self.failed = runs_script, False
        roster = Roster[JoinedNode](count, runs_script, slurm.other_nodes(count.most))
        try:
            token = self.token or find_token(self.token_file)
            self.server = JoinServer(listener, token, self.job_id, roster, self.on_signal)
        except BaseException:
            listener.close()
            raise
        return self.server

    async def seat(
        self,
        waiting: Callable[[str], object],
        limit: float = math.inf,
        attempt: int = 0,
        own_address: str | None = None,
    ) -> Seating | None:
        """Waits for enough nodes for a group. Returns None if `limit` seconds pass first."""
        assert self.server
        tell = partial(call_soon, asyncio.get_running_loop(), waiting)
        nodes = await self.server.run(self.server.gather(tell, limit))
        if nodes is None:
            return None
        seen = min((node.our_address for node in nodes), key=is_loopback, default=None)
        runs_ranks = self.server.roster.own_is_seated
        return Seating(nodes, attempt, seen and choose_address(own_address, seen), runs_ranks)

    def end(self, status: int) -> None:
        """The other nodes exit now, with this status."""
        server, self.server = self.server, None
        if server:
            server.close(status)
