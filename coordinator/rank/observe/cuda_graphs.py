"""Counts the collectives that CUDA graphs launch, which torch counts only as it captures them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .torch_private import wrap

Function = Callable[..., Any]


class GraphCounter:
    def __init__(self, issued: Callable[[], Mapping[str, int]]) -> None:
        """`issued` gives torch's count for each NCCL communicator."""
        self._issued = issued
        #: By communicator: what to add to torch's count to get the collectives that were launched.
        self.corrections: Counter[str] = Counter()
        self._before: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()

    @property
    def capturing(self) -> bool:
        return bool(self._before)

    def install(self, undo: contextlib.ExitStack) -> None:
        def beginning(begin: Function) -> Function:
            def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
                self._before[graph] = Counter(self._issued())
                begin(graph, *args, **kwargs)

            return capture_begin

        def ending(end: Function) -> Function:
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
                if (before := self._before.get(graph)) is not None:
                    self._held[graph] = Counter(self._issued()) - before
                    self.corrections.subtract(self._held[graph])
                    del self._before[graph]
                end(graph, *args, **kwargs)

            return capture_end

        def replaying(launch: Function) -> Function:
            def replay(graph: Any) -> None:
                if held := self._held.get(graph):
                    self.corrections.update(held)
                launch(graph)

            return replay

        wrap(torch.cuda.CUDAGraph, "capture_begin", beginning, undo)
        wrap(torch.cuda.CUDAGraph, "capture_end", ending, undo)
        wrap(torch.cuda.CUDAGraph, "replay", replaying, undo)
