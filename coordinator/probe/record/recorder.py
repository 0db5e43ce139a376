"""The log's hooks in torch, as one whole."""

import contextlib
from collections.abc import Callable

import torch

from ...oplog.writer import LogWriter
from . import stores
from .cuda_graphs import GraphCounter
from .groups import RecordedGroups
from .handles import Handles
from .kernels import DispatchKernels
from .native_waits import NativeWaits
from .python_backends import PythonBackends


class Recorder:
    def __init__(
        self,
        log: LogWriter,
        rank: int,
        world_size: int,
        is_shared_store: Callable[[object], bool],
    ) -> None:
        self.log, self._is_shared_store = log, is_shared_store
        self._native = NativeWaits(log)
        self.graphs = GraphCounter(log)
        self.handles = Handles(log, self._native.in_backward)
        self._backends = PythonBackends(log, lambda group: self.groups[group], self.handles)
        self.groups: RecordedGroups = RecordedGroups(
            log, rank, world_size, is_shared_store, self._backends.adopt
        )

    def install(
        self,
        is_own_client: Callable[[object], bool],
        tell: Callable[[str, str], None],
        undo: contextlib.ExitStack,
    ) -> None:
        """Patches torch, or raises if it does not fit. `tell` takes a fact and what follows."""

        def tell_of_unknown(operator: str) -> None:
            tell(
                f"torch {torch.__version__} has an operator that we don't know, {operator}",
                "so a hang in it shows only as a timeout, and an error in a call that has used it "
                "ends the group even with recover=",
            )

        undo.enter_context(self._backends.patches)
        kernels = DispatchKernels(
            self.log, self.groups, self.handles, self._native, self.graphs, tell_of_unknown
        )
        for part in (self.groups, self.handles, self._native, self.graphs, kernels):
            part.install(undo)
        stores.install(self.log, self._is_shared_store, is_own_client, undo)
