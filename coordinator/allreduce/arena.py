"""The sums that the members on one host make in their shared memory.

Work proceeds in turns, which alternate between two sets of slots. In a turn each member writes
only its own places, then meets the others, and only then reads theirs. A set is written again two
turns later, after a barrier that nobody reaches while still reading it, so no turn needs a closing
barrier.

Every member gets the same bits: either one member makes each sum, or all add in the same order.
"""

import functools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .barrier import Barrier
from .segment import SIGNATURE_BYTES, Layout

HALVES = (torch.float16, torch.bfloat16)
CACHED_SHAPES = 256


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
    #: Each member's slot, where every member adds them all.
    terms: tuple[Tensor, ...]
    #: Otherwise: the columns that this member adds, if any, and where their sums go.
    share: tuple[Tensor, Tensor] | None
    total: Tensor
    two_shot: bool


#: All that a turn needs to know about a dtype and shape, for each set of slots.
SlotPlan = tuple[_Views, _Views]


class Arena:
    def __init__(self, memory: mmap.mmap, layout: Layout, member: int, timeout: float) -> None:
        self.layout = layout
        self.barrier = Barrier(memory, layout, member, timeout)
        self.slot_bytes = layout.slot_bytes
        self._memory = memory
        self._member = member
        self._members = layout.members
        self._direct = layout.direct
        self._turn = 0
        self._plans: dict[tuple[torch.dtype, torch.Size], SlotPlan] = {}
        starts = (layout.table(0), layout.table(1))
        self._tables = [slice(at, at + layout.table_bytes) for at in starts]
        self._signatures = [slice(at, at + layout.members * SIGNATURE_BYTES) for at in starts]
        own = [at + member * SIGNATURE_BYTES for at in starts]
        self._own_signature = [slice(at, at + SIGNATURE_BYTES) for at in own]

    def sum(self, tensor: Tensor, signature: bytes) -> bytes | None:
        """Sums a contiguous tensor in place.

        If the members' signatures differ, leaves it alone and returns them all.
        """
        for chunk in self._chunks(tensor):
            if table := self.sum_chunk(self.plan(chunk), chunk, signature):
                return table
        return None

    def sum_chunk(self, plan: SlotPlan, chunk: Tensor, signature: bytes) -> bytes | None:
        """The same for a tensor that fits a slot. Flat, as calls are most of the cost."""
        # Whatever its tensor, a member's turn begins with the same barrier and ends there if the
        # signatures differ. So members that chose different algorithms still stay in step.
        turn = self._turn = self._turn ^ 1
        views = plan[turn]
        self._memory[self._own_signature[turn]] = signature
        views.own.copy_(chunk)
        if self._direct or views.two_shot:
            self.barrier.meet()
        else:
            self.barrier.meet(functools.partial(_add_share, views))
        if (table := self._memory[self._signatures[turn]]) != signature * self._members:
            return table
        if self._members == 2:
            # The chunk stands in for its own slot: one stream less through the cache.
            if self._member:
                torch.add(views.terms[0], chunk, out=chunk)
            else:
                chunk.add_(views.terms[1])
        elif self._direct:
            add_in_order(views.terms, chunk)
        else:
            if views.two_shot:
                _add_share(views)
                self.barrier.meet()
            chunk.copy_(views.total)
        return None

    def compare(self, signature: bytes) -> bytes | None:
        """A turn without data. Returns the members' signatures if they differ."""
        self._turn ^= 1
        self._memory[self._own_signature[self._turn]] = signature
        self.barrier.meet()
        table = self._memory[self._signatures[self._turn]]
        return None if table == signature * self._members else table

    def sum_on_leader(self, tensor: Tensor, signature: bytes) -> None:
        """For members whose signatures are equal. The others' tensors are left undefined."""
        if not self._direct:  # Among many, sharing the additions is quicker.
            self.sum(tensor, signature)
            return
        for chunk in self._chunks(tensor):
            self._turn ^= 1
            views = self.plan(chunk)[self._turn]
            if self._member != 0:
                views.own.copy_(chunk)
            self.barrier.meet()
            for term in views.terms[1:] if self._member == 0 else ():
                chunk.add_(term)

    def broadcast(self, tensor: Tensor) -> None:
        """Gives every member the leader's contiguous tensor."""
        for chunk in self._chunks(tensor):
            self._turn ^= 1
            slot = self.plan(chunk)[self._turn].total
            if self._member == 0:
                slot.copy_(chunk)
            self.barrier.meet()
            if self._member != 0:
                chunk.copy_(slot)

    def announce(self, table: bytes) -> bytes:
        """Gives every member the leader's table of the whole team's signatures."""
        self._turn ^= 1
        if self._member == 0:
            self._memory[self._tables[self._turn]] = table
        self.barrier.meet()
        return self._memory[self._tables[self._turn]]

    def plan(self, chunk: Tensor) -> SlotPlan:
        key = (chunk.dtype, chunk.shape)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= CACHED_SHAPES:
                self._plans.clear()
            # Made in inference mode, the views could never be written outside it.
            with torch.inference_mode(False):
                plan = self._plans[key] = (self._views(chunk, 0), self._views(chunk, 1))
        return plan

    def _chunks(self, tensor: Tensor) -> Sequence[Tensor]:
        if tensor.nbytes <= self.slot_bytes:
            return (tensor,)
        step = self.slot_bytes // tensor.element_size()
        whole, rest = divmod(tensor.numel(), step)
        return tensor.view(-1).split_with_sizes([step] * whole + [rest] * bool(rest))

    def _views(self, chunk: Tensor, turn: int) -> _Views:
        layout, numel, members = self.layout, chunk.numel(), self._members
        flat = torch.frombuffer(
            self._memory,
            dtype=chunk.dtype,
            offset=layout.slot_set(turn),
            count=layout.slots * self.slot_bytes // chunk.element_size(),
        )
        rows = flat.view(layout.slots, -1)[:, :numel]
        terms = rows.view(members, *chunk.shape).unbind() if self._direct else ()
        two_shot = chunk.nbytes > one_shot_bytes(layout)
        share = None
        if two_shot:
            columns = slice(numel * self._member // members, numel * (self._member + 1) // members)
            share = (rows[:members, columns], rows[-1, columns])
        elif self._member == 0 and not self._direct:
            share = (rows[:members], rows[-1])
        own, total = rows[self._member].view(chunk.shape), rows[-1].view(chunk.shape)
        return _Views(own, terms, share, total, two_shot)


def _add_share(views: _Views) -> None:
    if views.share is not None:
        terms, out = views.share
        torch.sum(terms, 0, dtype=out.dtype, out=out)  # Accumulates half precision in float32.
