"""Puts the log's hooks into torch, all of them or none."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...allreduce.reducer import Reducer
from ...diagnosis.operations import ANY, CUSTOM, Communicator, compact
from ...oplog.writer import LogWriter
from ..context import RankContext
from . import stores
from .cuda_graphs import GraphCounter
from .engine import EngineCollectives
from .groups import RecordedGroups, key_of
from .handles import Handles
from .kernels import DispatchKernels
from .native_waits import NativeWaits
from .notices import tell
from .python_backends import PythonBackends
from .summary import CallSummaries, LoggedSummaries
from .tensors import describe_one

_LOST = (
    "so a hang shows only as a timeout that names no culprit, and an error in a call that has "
    "begun ends the group even with recover="
)


class Recorder:
    def __init__(self, ctx: RankContext, log: LogWriter, undo: contextlib.ExitStack) -> None:
        self._ctx, self.log, self._undo = ctx, log, undo
        self.summaries = CallSummaries(ctx.rank, ctx.world_size)
        self._groups: RecordedGroups | None = None
        self._engine = EngineCollectives(
            ctx.rank, ctx.world_size, lambda: vars(ctx).get("device"), self._tell_of_compiled
        )
        ctx._collective, ctx._is_waiting = self._engine, lambda: self.log.is_waiting

    def start(self, is_our_store: Callable[[object], bool]) -> None:
        try:
            with contextlib.ExitStack() as undo:
                self._install(is_our_store, undo)
                self._undo.enter_context(undo.pop_all())
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            self.log.stop()
            fact = f"operations can't be recorded on torch {torch.__version__} ({reason})"
            tell(self._ctx, fact, _LOST)

    def _tell_of_unknown(self, operator: str) -> None:
        tell(
            self._ctx,
            f"torch {torch.__version__} has an operator that we don't know, c10d::{operator}",
            "so a hang in it shows only as a timeout, and an error in a call that has used it "
            "ends the group even with recover=",
        )

    def _tell_of_compiled(self, name: str) -> None:
        tell(
            self._ctx,
            f"ctx.collective({name!r}) is inside code that torch.compile traces",
            "so a hang in it shows only as a timeout, and from now on an error in a call ends the "
            "group even with recover=; enter the block outside the compiled function",
        )

    def _install(self, is_our_store: Callable[[object], bool], undo: contextlib.ExitStack) -> None:
        log, rank, world_size = self.log, self._ctx.rank, self._ctx.world_size
        native, graphs = NativeWaits(log), GraphCounter(log)
        handles = Handles(log, native.in_backward)
        later = undo.enter_context(contextlib.ExitStack())
        backends = PythonBackends(log, lambda group: groups[group], handles, later)
        groups: RecordedGroups = RecordedGroups(log, rank, world_size, is_our_store, backends.adopt)
        for part in (
            groups,
            handles,
            native,
            graphs,
            DispatchKernels(log, groups, handles, native, graphs, self._tell_of_unknown),
        ):
            part.install(undo)
        stores.install(log, is_our_store, lambda: vars(self._ctx).get("store"), undo)
        self._groups = groups
        self._engine.record(log, graphs)
        self.summaries = LoggedSummaries(rank, world_size, log, handles.completed)
        self._ctx._log = log
        log.start()

    def making_our_group(self) -> contextlib.AbstractContextManager[None]:
        return self._groups.making_ours() if self._groups else contextlib.nullcontext()

    def make_private_group(
        self, name: str, label: str, ranks: Sequence[int], make: Callable[[], Any]
    ) -> Any:
        return self._groups.make_private(name, label, ranks, make) if self._groups else make()

    def record_all_reduces(self, reducer: Reducer) -> None:
        if self._groups:
            name, members = reducer.team.name, compact(reducer.team.ranks)
            made = Communicator(key_of(CUSTOM, name, members), f"{name}_custom", members, CUSTOM)
            reducer.record(
                self.log,
                self.log.collectives(made),
                # It compares sizes by itself, and raises on every member.
                lambda tensor: describe_one("all_reduce", ANY, tensor.shape, tensor.dtype, False),
            )
