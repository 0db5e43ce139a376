"""What every path has in common: the log, tensors of any layout, and failure."""

import abc
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..model.errors import Diagnosis, FailureKind, PeerLost
from ..oplog.counters import SeriesCounter
from ..oplog.writer import Entry, LogWriter
from . import signature
from .arena import CACHED_SHAPES, HALVES, Arena, SlotPlan
from .team import Team

DTYPES = (
    *(torch.float32, torch.float64, *HALVES),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
#: torch cannot add these, and in two's complement their signed twins have the same sums.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
SUMMED = frozenset({*DTYPES, *_SIGNED})
#: A shape's plan, its signature and its description for the log.
_Shape = tuple[SlotPlan, bytes, bytes]
_PLAIN = (Tensor, torch.nn.Parameter)
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


def _disown() -> None:
    """A child shares the memory but not the count of turns: it would spoil its parent's sums."""
    for reducer in _reducers:
        message = "all_reduce works only in the rank's own process, not in a forked child"
        reducer._broken = partial(RuntimeError, message)
        reducer._arena = None  # Or its exit would tell the peers that the parent has left.


os.register_at_fork(after_in_child=_disown)


def _packed(tensor: Tensor) -> Tensor:
    """The same tensor if its memory holds just its values, in order. gloo assumes that."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def reduce_by(group: dist.ProcessGroup, tensor: Tensor) -> None:
    """The process group's sum, in place, for a tensor of any layout."""
    if tensor.layout is not torch.strided:
        dist.all_reduce(tensor, group=group)
        return
    plain = tensor.detach()
    packed = _packed(plain)
    dist.all_reduce(packed, group=group)
    if packed is not plain:
        with torch.inference_mode():
            plain.copy_(packed)


class Reducer(abc.ABC):
    """Sums tensors over a team. One thread at a time may reduce; any may interrupt."""

    def __init__(self, team: Team, arena: Arena) -> None:
        self.team = team
        self._recording: tuple[LogWriter, SeriesCounter, Callable[[Tensor], bytes]] | None = None
        self._arena: Arena | None = arena
        self._busy = threading.Lock()
        #: Makes the error that every later all-reduce raises.
        self._broken: Callable[[], Exception] | None = None
        _reducers.add(self)

    def record(
        self, log: LogWriter, counter: SeriesCounter, describe: Callable[[Tensor], bytes]
    ) -> None:
        """From now on each all-reduce is an entry of `log`."""
        self._recording = log, counter, describe

    def _recorded(self, tensor: Tensor) -> contextlib.AbstractContextManager[None]:
        if self._recording is None:
            return contextlib.nullcontext()
        log, counter, describe = self._recording
        log.accept(entry := log.begin(counter, describe(tensor)))
        return log.waiting(entry)

    def reduce(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the team, in place, and returns it."""
        if is_dynamo_compiling():  # It can't trace the turns, so they run between its graphs.
            return cast(Tensor, torch.compiler.disable(self.reduce)(tensor))
        if not isinstance(tensor, Tensor):
            raise TypeError(f"all_reduce takes a tensor, not {type(tensor).__name__}")
        arena = self._arena
        if self._broken:
            raise self._broken()
        assert arena is not None  # `close` marks it broken first.
        if not self._busy.acquire(False):
            raise RuntimeError(f"Two threads are in {self.team.name}.all_reduce at once")
        try:
            with self._recorded(tensor):
                self._reduce_any(arena, tensor)
        finally:
            self._busy.release()
        return tensor

    def _reduce_any(self, arena: Arena, tensor: Tensor) -> None:
        numel = tensor.numel()
        dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and self._owns(tensor)
        signed = signature.encode(numel, tensor.dtype, dense)
        if dense and numel and self._takes(tensor):
            self._reduce_dense(arena, tensor, signed)
        else:
            self._guarded(arena, None, signed)
            if numel:
                reduce_by(self.team.cpu_group if tensor.is_cpu else self.team.group, tensor)

    def decline(self, numel: int, dtype: torch.dtype) -> None:
        """Takes a turn without data, which is a mismatch for any member that sums in it."""
        if self._broken:
            raise self._broken()
        assert self._arena is not None
        self._guarded(self._arena, None, signature.encode(numel, dtype, False))

    def set_timeout(self, seconds: float) -> None:
        """The limit on each later wait."""
        if arena := self._arena:
            arena.barrier.timeout = seconds

    def interrupt(self) -> None:
        """From any thread: the present wait and all later ones raise `PeerLost`."""
        self._broken = self._broken or partial(PeerLost, "The all-reduce was interrupted")
        if arena := self._arena:
            arena.barrier.interrupt()

    def give_up(self, error: BaseException) -> None:
        """Leaves after `error`, as gloo closes its connections, so that no peer waits in vain.

        Later all-reduces raise it again as this rank's own failure, unless it was a lost peer.
        """
        self._break(error)
        self.close()

    def close(self) -> None:
        """Lets go of the memory. A thread that is still inside keeps it mapped until it leaves."""
        self._broken = self._broken or partial(PeerLost, "The all-reduce is closed")
        self.interrupt()
        if arena := self._arena:
            arena.barrier.leave()
        self._arena = None

    def _reduce_dense(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        # As with the process group, autograd does not see the sum and any tensor may be written.
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self._reduce_dense(arena, tensor, signed)
        if tensor.requires_grad:
            tensor = tensor.data
        if tensor.dtype in _SIGNED:
            tensor = tensor.view(_SIGNED[tensor.dtype])
        packed = _packed(tensor)
        self._guarded(arena, packed, signed)
        if packed is not tensor:
            tensor.copy_(packed)

    def _guarded(self, arena: Arena, tensor: Tensor | None, signed: bytes) -> None:
        try:
            if tensor is None:
                self._compare(arena, signed)
            else:
                self._sum(arena, tensor, signed)
        except Diagnosis:
            raise  # Every member raises it at the same point, so they are still in step.
        except BaseException as error:
            self._break(error)
            raise

    def _break(self, error: BaseException) -> None:
        # Out of step for good: another turn could pair this tensor with a peer's earlier one.
        own_rank = (self.team.ranks[self.team.rank],)
        message = f"rank {own_rank[0]}'s earlier all-reduce was cut short by {error!r}"
        self._broken = self._broken or (
            partial(PeerLost, message)
            if isinstance(error, PeerLost)
            else partial(Diagnosis, message, FailureKind.EXCEPTION, own_rank)
        )

    def _owns(self, tensor: Tensor) -> bool:
        """Whether the tensor is on the team's device."""
        return tensor.is_cpu

    def _takes(self, tensor: Tensor) -> bool:
        """Whether this path sums it. May depend on nothing but its size and dtype."""
        return tensor.dtype in SUMMED

    def _compare(self, arena: Arena, signed: bytes) -> None:
        """Raises a `Diagnosis` unless every member has the same signature."""
        if table := arena.compare(signed):
            raise signature.mismatch(self.team, range(self.team.size), table)

    @abc.abstractmethod
    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        """Compares signatures, then sums a contiguous tensor in place."""


class SharedMemoryReducer(Reducer):
    """For a team on one host."""

    def __init__(self, team: Team, arena: Arena) -> None:
        super().__init__(team, arena)
        self._shapes: dict[tuple[torch.dtype, torch.Size], _Shape] = {}
        #: Most small sums end within microseconds, and are logged in one go afterwards. This is
        #: the detail of such a sum while it runs, and its entry once it has had to sleep.
        self._unlogged = b""
        self._entry: Entry | None = None

    def reduce(self, tensor: Tensor) -> Tensor:
        # A model repeats a few small shapes, for which deciding costs as much as adding. This
        # takes the same turn as the general route, so members need not agree on taking it.
        ordinary = (
            not is_dynamo_compiling()
            and type(tensor) is Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not tensor.requires_grad
            and (torch.is_inference_mode_enabled() or not tensor.is_inference())
        )
        known = self._shapes.get((tensor.dtype, tensor.shape)) if ordinary else None
        arena = self._arena
        if known is None or arena is None or self._broken or not self._busy.acquire(False):
            return super().reduce(tensor)
        plan, signed, self._unlogged = known
        recording, began = self._recording, monotonic()
        try:
            table = arena.sum_chunk(plan, tensor, signed)
            if recording and self._unlogged:
                recording[0].record(recording[1], self._unlogged, began)
            elif recording and self._entry:
                recording[0].end(self._entry)
        except BaseException as error:
            self._break(error)
            self._log_the_wait()
            if recording and self._entry:
                recording[0].fail(self._entry)
            raise
        finally:
            self._unlogged, self._entry = b"", None
            self._busy.release()
        if table:
            raise signature.mismatch(self.team, range(self.team.size), table)
        return tensor

    def record(
        self, log: LogWriter, counter: SeriesCounter, describe: Callable[[Tensor], bytes]
    ) -> None:
        super().record(log, counter, describe)
        self._shapes = {}
        if arena := self._arena:
            arena.barrier.before_sleep = self._log_the_wait

    def _log_the_wait(self) -> None:
        detail, self._unlogged = self._unlogged, b""
        if detail and self._recording:
            log, counter, _ = self._recording
            self._entry = log.begin(counter, detail)
            log.accept(self._entry)

    def close(self) -> None:
        if arena := self._arena:
            arena.barrier.before_sleep = None
        super().close()
        self._shapes = {}

    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        if table := arena.sum(tensor, signed):
            raise signature.mismatch(self.team, range(self.team.size), table)
        numel, dtype = tensor.numel(), tensor.dtype
        # The signature is another if the caller's tensor was unsigned, and this is a view of it.
        if tensor.nbytes <= arena.slot_bytes and signed == signature.encode(numel, dtype, True):
            if len(self._shapes) >= CACHED_SHAPES:
                self._shapes.clear()
            detail = self._recording[2](tensor) if self._recording else b""
            self._shapes[dtype, tensor.shape] = (arena.plan(tensor), signed, detail)
