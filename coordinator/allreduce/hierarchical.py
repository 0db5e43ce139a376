"""For a team on several hosts: sum within each host, then between the hosts' leaders.

The leaders use the team's own gloo group, point to point, so no further group has to connect and
the group's collectives keep their order whichever thread sums.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.errors import PeerLost
from ..system.clock import as_timeout
from . import signature
from .arena import HALVES, Arena, add_in_order
from .reducer import Reducer
from .segment import SIGNATURE_BYTES
from .team import Team

#: Keeps our messages apart from the user's own sends on the same group.
_TAG = 0x636F6F72
#: Up to here, three or more leaders send each other whole tensors rather than take a second round.
SWAP_BYTES = 128 << 10
#: A tensor is summed this much at a time, which bounds the leader's buffer.
PIECE_BYTES = 8 << 20
#: Each of a piece's parts is sent, and later added, while it is in the cache.
_PART_BYTES = 1 << 20
#: As it is before a rank's hooks are put on it.
_unrecorded_wait = dist.Work.wait


class HierarchicalReducer(Reducer):
    def __init__(self, team: Team, arena: Arena) -> None:
        super().__init__(team, arena)
        self._leaders = team.leaders
        self._leads = team.rank in self._leaders
        self._peers = [(i, peer) for i, peer in enumerate(self._leaders) if peer != team.rank]
        self._alone = len(team.neighbours) == 1
        self._timeout = _as_timeout(team.timeout)
        # torch's rerouted all-reduces have only the backend, and may overlap those of `ctx` on it.
        self._tag = _TAG + (team.cpu_group is team.gloo)
        #: For the data. The signatures before it are recorded, which shows a broken network.
        self._gloo = team.gloo or team.cpu_group
        #: Kept, since fresh pages cost as much as the additions.
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        by_host = [
            [m for m in range(team.size) if team.hosts[m] == team.hosts[leader]]
            for leader in self._leaders
        ]
        self._table_order = [member for members in by_host for member in members]
        self._table_sizes = [len(members) * SIGNATURE_BYTES for members in by_host]

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        self._timeout = _as_timeout(seconds)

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
        self._exchange(self.team.cpu_group, [own] * len(parts), parts)
        return bytes(table)

    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        self._compare(arena, signed)
        # A host's partial sum must not be rounded to half precision.
        dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
        for piece in _split(tensor.view(-1), PIECE_BYTES // dtype.itemsize):
            work = piece.to(dtype)
            whole = len(self._leaders) == 2 or work.nbytes <= SWAP_BYTES
            length = _PART_BYTES // dtype.itemsize if whole else len(work)
            parts = _split(work, length)
            on_host = (self._sum_on_host(arena, part, signed) for part in parts)
            if not self._leads:
                totals: Iterator[Tensor] = iter(list(on_host))
            elif whole:
                totals = self._swap_and_add(on_host, work, length)
            else:
                totals = map(self._share_and_add, on_host)
            for result, total in zip(_split(piece, length), totals, strict=True):
                if self._leads and work is not piece:
                    result.copy_(total)
                if not self._alone:
                    arena.broadcast(result)

    def _sum_on_host(self, arena: Arena, part: Tensor, signed: bytes) -> Tensor:
        if not self._alone:
            arena.sum_on_leader(part, signed)
        return part

    def _swap_and_add(
        self, parts: Iterator[Tensor], piece: Tensor, length: int
    ) -> Iterator[Tensor]:
        """Every leader adds everything. `parts` makes those of `piece`, each `length` long."""
        inboxes = list(zip(*(_split(row, length) for row in self._rows(piece)), strict=True))
        # gloo sends only once it has heard of the receive, so all of those come first.
        receives = [self._receive(self._gloo, inbox) for inbox in inboxes]
        sends = [(part, self._send(self._gloo, [part] * len(self._leaders))) for part in parts]
        for inbox, received, (part, sent) in zip(inboxes, receives, sends, strict=True):
            self.wait_for_peers(self._gloo, received + sent)
            yield self._add(part, inbox)

    def _share_and_add(self, piece: Tensor) -> Tensor:
        """Each leader adds a share, and sends that to the others."""
        shares = piece.tensor_split(len(self._leaders))
        own = shares[self._leaders.index(self.team.rank)]
        self._exchange(self._gloo, shares, inbox := self._rows(own))
        self._exchange(self._gloo, [self._add(own, inbox)] * len(shares), shares)
        return piece

    def _rows(self, like: Tensor) -> Sequence[Tensor]:
        """Room for a tensor from each leader."""
        needed = len(self._leaders) * like.nbytes
        if self._buffer.nbytes < needed:
            with torch.inference_mode(False):
                self._buffer = self._buffer.new_empty(needed)
        return self._buffer[:needed].view(like.dtype).view(len(self._leaders), -1).unbind()

    def _add(self, own: Tensor, inbox: Sequence[Tensor]) -> Tensor:
        terms, index = list(inbox), self._leaders.index(self.team.rank)
        # From the third term on, `own` would be overwritten before its turn to be added.
        terms[index] = own if index < 2 else terms[index].copy_(own)
        add_in_order(terms, own)
        return own

    def _exchange(
        self, group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> None:
        """Sends each other leader its tensor, and receives one from each."""
        self.wait_for_peers(group, self._receive(group, incoming) + self._send(group, outgoing))

    def _receive(self, group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> list[dist.Work]:
        with _losing_a_host():
            return [group.recv([tensors[i]], peer, self._tag) for i, peer in self._peers]

    def _send(self, group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> list[dist.Work]:
        with _losing_a_host():
            return [group.send([tensors[i]], peer, self._tag) for i, peer in self._peers]

    def wait_for_peers(self, group: dist.ProcessGroup, works: Sequence[dist.Work]) -> None:
        """gloo cannot be interrupted: this ends when the peer answers or dies, or at the limit."""
        wait = _unrecorded_wait if group is self.team.gloo else dist.Work.wait
        with _losing_a_host():
            for work in works:
                wait(work, self._timeout)


@contextmanager
def _losing_a_host() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        what = "Timed out waiting for" if "Timed out" in str(error) else "Lost"
        raise PeerLost(f"{what} another host in an all-reduce: {error}") from error


def _as_timeout(seconds: float) -> timedelta:
    return as_timeout(max(seconds, 0.001))


def _split(flat: Tensor, length: int) -> Sequence[Tensor]:
    return (flat,) if len(flat) <= length else flat.split(length)
