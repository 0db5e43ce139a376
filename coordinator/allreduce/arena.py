"""The sums that the members on one host make in their shared memory.

Work proceeds in turns, which alternate between two sets of slots. In a turn each member writes
only its own places, then meets the others, and only then reads theirs. A set is written again two
turns later, after a barrier that nobody reaches while still reading it, so no turn needs a closing
barrier.

Every member gets the same bits: either one member makes each sum, or all add in the same order.
"""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coordinator.allreduce.barrier import Barrier
from coordinator.allreduce.segment import SIGNATURE_BYTES, Layout

HALVES = (torch.float16, torch.bfloat16)
_CACHED_SHAPES = 256


def one_shot_bytes(layout: Layout) -> int:
    """Up to this size, a second barrier costs more than sharing the additions saves."""
    return layout.slot_bytes if layout.direct else min(128 << 10, layout.slot_bytes // 2)


def add_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    """`out` may be one of the first two terms. Half precision is rounded once, from float32."""
    if len(terms) == 2:
        torch.add(terms[0], terms[1], out=out)
    elif out.dtype in HALVES:
        total = terms[0].float()
        for term in terms[1:]:
            total.add_(term)
        out.copy_(total)
    else:
        torch.add(terms[0], terms[1], out=out)
        for term in terms[2:]:
            out.add_(term)


@dataclass(frozen=True, slots=True)
class _Views:
    """One set of slots, seen as tensors of one dtype and shape."""

    own: Tensor
    #: The leader's slot, or in a direct layout each member's.
    terms: tuple[Tensor, ...]
    total: Tensor
    #: The columns that this member adds, if any, and where their sums go.
    share: tuple[Tensor, Tensor] | None
    two_shot: bool


class Arena:
    def __init__(self, memory: mmap.mmap, layout: Layout, member: int, timeout: float) -> None:
        self.layout = layout
        self.barrier = Barrier(memory, layout, member, timeout)
        self.slot_bytes = layout.slot_bytes
        self._memory = memory
        self._member = member
        self._members = layout.members
        self._direct = layout.direct
        self._tables = (layout.table(0), layout.table(1))
        self._turn = 0
        self._views: dict[tuple[int, torch.dtype, torch.Size], _Views] = {}

    def sum(self, tensor: Tensor, signature: bytes) -> bytes | None:
        """Sums a contiguous tensor in place.

        If the members' signatures differ, leaves it alone and returns them all.
        """
        if tensor.nbytes <= self.slot_bytes:
            return self._sum_chunk(tensor, signature)
        for chunk in self._chunks(tensor):
            if table := self._sum_chunk(chunk, signature):
                return table
        return None

    def compare(self, signature: bytes) -> bytes | None:
        """A turn without data. Returns the members' signatures if they differ."""
        self._sign(signature)
        self.barrier.meet()
        return self._differences(signature)

    def broadcast(self, tensor: Tensor) -> None:
        """Gives every member the leader's contiguous tensor."""
        for chunk in self._chunks(tensor):
            self._turn ^= 1
            slot = self._views_for(chunk).terms[0]
            if self._member == 0:
                slot.copy_(chunk)
            self.barrier.meet()
            if self._member != 0:
                chunk.copy_(slot)

    def announce(self, table: bytes) -> bytes:
        """Gives every member the leader's table of the whole team's signatures."""
        self._turn ^= 1
        place = slice(self._tables[self._turn], self._tables[self._turn] + self.layout.table_bytes)
        if self._member == 0:
            self._memory[place] = table
        self.barrier.meet()
        return self._memory[place]

    def _chunks(self, tensor: Tensor) -> Sequence[Tensor]:
        step = self.slot_bytes // tensor.element_size()
        whole, rest = divmod(tensor.numel(), step)
        return tensor.view(-1).split_with_sizes([step] * whole + [rest] * bool(rest))

    def _sign(self, signature: bytes) -> None:
        """Begins a turn."""
        self._turn ^= 1
        start = self._tables[self._turn] + self._member * SIGNATURE_BYTES
        self._memory[start : start + SIGNATURE_BYTES] = signature

    def _differences(self, signature: bytes) -> bytes | None:
        start = self._tables[self._turn]
        table = self._memory[start : start + self._members * SIGNATURE_BYTES]
        return None if table == signature * self._members else table

    def _sum_chunk(self, chunk: Tensor, signature: bytes) -> bytes | None:
        # Whatever its tensor, a member's turn begins with the same barrier and ends there if the
        # signatures differ. So members that chose different algorithms still stay in step.
        self._sign(signature)
        views = self._views_for(chunk)
        views.own.copy_(chunk)
        if self._direct or views.two_shot:
            self.barrier.meet()
        else:
            self.barrier.meet_at_leader(lambda: _add_share(views))
        if table := self._differences(signature):
            return table
        if self._direct:
            self._one_shot(views, chunk)
            return None
        if views.two_shot:
            _add_share(views)
            self.barrier.meet()
        chunk.copy_(views.total)
        return None

    def _one_shot(self, views: _Views, chunk: Tensor) -> None:
        terms = list(views.terms)
        if self._member < 2:
            terms[self._member] = chunk  # Equal to its slot, and one stream less through the cache.
        add_in_order(terms, chunk)

    def _views_for(self, chunk: Tensor) -> _Views:
        key = (self._turn, chunk.dtype, chunk.shape)
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= _CACHED_SHAPES:
                self._views.clear()
            # Made in inference mode, they could never be written outside it.
            with torch.inference_mode(False):
                views = self._views[key] = self._make_views(chunk)
        return views

    def _make_views(self, chunk: Tensor) -> _Views:
        layout, numel, members = self.layout, chunk.numel(), self._members
        flat = torch.frombuffer(
            self._memory,
            dtype=chunk.dtype,
            offset=layout.slot_set(self._turn),
            count=layout.slots * self.slot_bytes // chunk.element_size(),
        )
        rows = flat.view(layout.slots, -1)[:, :numel]
        terms = tuple(rows[i].view(chunk.shape) for i in range(members if self._direct else 1))
        two_shot = chunk.nbytes > one_shot_bytes(layout)
        share = None
        if two_shot:
            columns = slice(numel * self._member // members, numel * (self._member + 1) // members)
            share = (rows[:members, columns], rows[-1, columns])
        elif self._member == 0 and not self._direct:
            share = (rows[:members], rows[-1])
        own, total = rows[self._member].view(chunk.shape), rows[-1].view(chunk.shape)
        return _Views(own, terms, total, share, two_shot)


def _add_share(views: _Views) -> None:
    if views.share is not None:
        terms, out = views.share
        torch.sum(terms, 0, dtype=out.dtype, out=out)  # Accumulates half precision in float32.
