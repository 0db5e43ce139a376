"""Counts a rank's sends and receives, of which torch keeps no record."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...diagnosis.evidence import ANY_SOURCE, Route
from .torch_private import wrap


class TransferCounter:
    def __init__(self, rank: int, members: Callable[[Any], tuple[int, ...]]) -> None:
        """`members` gives a group's global ranks, or none if it is not a group of our ranks."""
        self._rank, self._members = rank, members
        #: How many were begun, by the group's name.
        self.begun: Counter[str] = Counter()
        #: The same by route.
        self.counts: Counter[Route] = Counter()
        #: Each send adds a positive number that stands for its tag, and each receive subtracts it.
        self.balances: Counter[Route] = Counter()
        self._handles: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def install(self, undo: contextlib.ExitStack) -> None:
        """`send`, `isend`, `batch_isend_irecv` and their twins all end in these three methods."""

        def sending(send: Callable[..., Any]) -> Callable[..., Any]:
            return lambda group, tensors, dstRank, tag: self._note(
                group, dstRank, tag, 1, send(group, tensors, dstRank, tag)
            )

        def receiving(recv: Callable[..., Any]) -> Callable[..., Any]:
            return lambda group, tensors, srcRank, tag: self._note(
                group, srcRank, tag, -1, recv(group, tensors, srcRank, tag)
            )

        def receiving_any(recv: Callable[..., Any]) -> Callable[..., Any]:
            return lambda group, tensors, tag: self._note(
                group, ANY_SOURCE, tag, -1, recv(group, tensors, tag)
            )

        wrap(dist.ProcessGroup, "send", sending, undo)
        wrap(dist.ProcessGroup, "recv", receiving, undo)
        wrap(dist.ProcessGroup, "recv_anysource", receiving_any, undo)

    def unfinished(self) -> set[int]:
        """The other ends of transfers whose handle is still held, and not complete."""
        held = filter(None, (ref() for ref in self._handles.keyrefs()))
        return {self._handles[handle] for handle in held if not handle.is_completed()}

    def _note(self, group: Any, index: int, tag: int, sign: int, handle: Any) -> Any:
        if members := self._members(group):
            peer = ANY_SOURCE if index == ANY_SOURCE else members[index]
            ends = (self._rank, peer) if sign > 0 else (peer, self._rank)
            self.begun[group.group_name] += 1
            self.counts[group.group_name, *ends] += 1
            self.balances[group.group_name, *ends] += sign * (1 + abs(hash((int(tag),))))
            if handle is not None:  # NCCL gives none inside a batch.
                self._handles[handle] = peer
        return handle
