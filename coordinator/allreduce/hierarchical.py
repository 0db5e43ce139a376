"""For a team on several hosts: sum within each host, then between the hosts' leaders.

The leaders use the team's own gloo group, point to point, so no further group has to connect and
the group's collectives keep their order whichever thread sums.
"""

from collections.abc import Sequence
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
#: A tensor is summed this much at a time, which bounds the leader's buffer.
PIECE_BYTES = 8 << 20
#: Several messages of this size, all posted at once, measured a quarter faster than one large one.
_MESSAGE_BYTES = 1 << 20
#: As it is before a rank's hooks are put on it.
_unrecorded_wait = dist.Work.wait
#: gloo has no "never", and overflows on much more than this many seconds.
_LONGEST = 20 * 86400.0


class HierarchicalReducer(Reducer):
    def __init__(self, team: Team, arena: Arena) -> None:
        super().__init__(team, arena)
        self._leaders = team.leaders
        self._leads = team.rank in self._leaders
        self._alone = len(team.neighbours) == 1
        self._timeout = _as_timeout(team.timeout)
        # torch's rerouted all-reduces use the group's bare backend, perhaps while another reducer
        # uses the group. Their transfers are not in the log, so their waits must not be either.
        bare = not isinstance(team.cpu_group, dist.ProcessGroup)
        self._tag, self._wait = _TAG + bare, _unrecorded_wait if bare else dist.Work.wait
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
        self._exchange([own] * len(parts), parts)
        return bytes(table)

    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        self._compare(arena, signed)
        # A host's partial sum must not be rounded to half precision.
        dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
        for piece in tensor.view(-1).split(PIECE_BYTES // dtype.itemsize):
            work = piece.to(dtype)
            if not self._alone:
                arena.sum_on_leader(work, signed)
            if self._leads:
                self._sum_between_hosts(work)
                piece.copy_(work)  # Nothing to do where they are the same tensor.
            if not self._alone:
                arena.broadcast(piece)

    def _sum_between_hosts(self, piece: Tensor) -> None:
        count, index = len(self._leaders), self._leaders.index(self.team.rank)
        whole = count == 2 or piece.nbytes <= SWAP_BYTES
        shares = [piece] * count if whole else piece.tensor_split(count)
        own = shares[index]
        if self._buffer.nbytes < count * own.nbytes:
            with torch.inference_mode(False):
                self._buffer = self._buffer.new_empty(count * own.nbytes)
        terms = list(self._buffer[: count * own.nbytes].view(own.dtype).view(count, -1))
        self._exchange(shares, terms)
        # From the third term on, `own` would be overwritten before its turn to be added.
        terms[index] = own if index < 2 else terms[index].copy_(own)
        add_in_order(terms, own)
        if not whole:
            self._exchange([own] * count, shares)

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends each other leader its tensor, and receives one from each."""
        group = self.team.cpu_group
        peers = [(i, peer) for i, peer in enumerate(self._leaders) if peer != self.team.rank]
        try:
            works = [
                transfer([message], peer, self._tag)
                for transfer, tensors in ((group.recv, incoming), (group.send, outgoing))
                for i, peer in peers
                for message in _messages(tensors[i])
            ]
            self.wait_for_peers(works)
        except RuntimeError as error:
            what = "Timed out waiting for" if "Timed out" in str(error) else "Lost"
            raise PeerLost(f"{what} another host in an all-reduce: {error}") from error

    def wait_for_peers(self, works: Sequence[dist.Work]) -> None:
        """gloo cannot be interrupted: this ends when the peer answers or dies, or at the limit."""
        for work in works:
            self._wait(work, self._timeout)


def _as_timeout(seconds: float) -> timedelta:
    return timedelta(seconds=min(max(seconds, 0.001), _LONGEST))


def _messages(tensor: Tensor) -> Sequence[Tensor]:
    whole = tensor.nbytes <= _MESSAGE_BYTES
    return (tensor,) if whole else tensor.split(_MESSAGE_BYTES // tensor.itemsize)
