"""For a team on several hosts: sum within each host, then between the hosts' leaders.

The leaders use the team's own gloo group, point to point, so no further group has to connect.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.errors import PeerLost
from . import signature
from .arena import HALVES, Arena, add_in_order
from .reducer import Reducer
from .segment import SIGNATURE_BYTES
from .team import Team

#: Keeps our messages apart from the user's own sends on the same group.
_TAG = 0x636F6F72
#: Up to here, three or more leaders send each other whole tensors rather than take a second round.
SWAP_BYTES = 128 << 10
#: Beyond this, gloo's ring measured faster: it overlaps sending with adding, on every rank.
RING_BYTES = 2 << 20
#: gloo has no "never", and overflows on much more than this many seconds.
_LONGEST = 20 * 86400.0


class HierarchicalReducer(Reducer):
    def __init__(self, team: Team, arena: Arena) -> None:
        super().__init__(team, arena)
        self._leaders = team.leaders
        self._leads = team.rank in self._leaders
        self._alone = len(team.neighbours) == 1
        self._timeout = timedelta(seconds=min(max(team.timeout, 0.001), _LONGEST))
        by_host = [
            [m for m in range(team.size) if team.hosts[m] == team.hosts[leader]]
            for leader in self._leaders
        ]
        self._table_order = [member for members in by_host for member in members]
        self._table_sizes = [len(members) * SIGNATURE_BYTES for members in by_host]

    def _compare(self, arena: Arena, signed: bytes) -> None:
        local = arena.compare(signed) or signed * arena.layout.members
        table = arena.announce(self._swap_tables(local) if self._leads else b"")
        if table != signed * self.team.size:
            raise signature.mismatch(self.team, self._table_order, table)

    def _swap_tables(self, local: bytes) -> bytes:
        own = torch.frombuffer(bytearray(local), dtype=torch.uint8)
        table = bytearray(sum(self._table_sizes))
        parts = torch.frombuffer(table, dtype=torch.uint8).split_with_sizes(self._table_sizes)
        parts[self._leaders.index(self.team.rank)].copy_(own)
        self._exchange([own] * len(parts), parts)
        return bytes(table)

    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        self._compare(arena, signed)
        # A host's partial sum must not be rounded to half precision.
        work = tensor.float() if tensor.dtype in HALVES else tensor
        if work.nbytes > RING_BYTES and work.dtype is not torch.int16:  # gloo has no int16.
            self._wait(lambda: [self.team.cpu_group.allreduce([work])])
            tensor.copy_(work)
            return
        if not self._alone:
            arena.sum(work, signed)
        if self._leads:
            self._sum_between_hosts(work.view(-1))
            tensor.copy_(work)  # Nothing to do where they are the same tensor.
        if not self._alone:
            arena.broadcast(tensor)

    def _sum_between_hosts(self, piece: Tensor) -> None:
        count, index = len(self._leaders), self._leaders.index(self.team.rank)
        whole = count == 2 or piece.nbytes <= SWAP_BYTES
        shares = [piece] * count if whole else piece.tensor_split(count)
        own = shares[index]
        terms = [torch.empty_like(own) if i != index else own for i in range(count)]
        self._exchange(shares, terms)
        if index >= 2:
            terms[index] = own.clone()  # `own` is overwritten before its turn to be added.
        add_in_order(terms, own)
        if not whole:
            self._exchange([own] * count, shares)

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends each other leader its tensor, and receives one from each."""
        group = self.team.cpu_group
        peers = [(i, peer) for i, peer in enumerate(self._leaders) if peer != self.team.rank]
        self._wait(
            lambda: [
                *(group.recv([incoming[i]], peer, _TAG) for i, peer in peers),
                *(group.send([outgoing[i]], peer, _TAG) for i, peer in peers),
            ]
        )

    def _wait(self, begin: Callable[[], Sequence[dist.Work]]) -> None:
        try:
            self.wait_for_peers(begin())
        except RuntimeError as error:
            what = "Timed out waiting for" if "Timed out" in str(error) else "Lost"
            raise PeerLost(f"{what} another host in an all-reduce: {error}") from error

    def wait_for_peers(self, works: Sequence[dist.Work]) -> None:
        """gloo cannot be interrupted: this ends when the peer answers or dies, or at the limit."""
        for work in works:
            work.wait(self._timeout)
