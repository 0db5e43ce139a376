"""Records an engine's own collectives, which torch never sees, as for `ctx.collective`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...diagnosis.operations import ENGINE, Communicator, compact
from ...model.text import ranges
from ...oplog.counters import SeriesCounter
from ...oplog.layout import encode_detail
from ...oplog.writer import Entry, LogWriter
from ..probe import Probe
from ..record.groups import key_of
from ..torch_private import run_while_tracing, stream_of

#: Gives the block for a collective's name and ranks, as `ctx.collective` does.
Blocks = Callable[[str, tuple[int, ...]], contextlib.AbstractContextManager[Any]]

_WHEN_COMPILED = (
    "so a hang in it shows only as a timeout, and from now on an error in a call ends the group "
    "even with recover=; enter the block outside the compiled function"
)


class _Block:
    def __init__(
        self, log: LogWriter, counter: SeriesCounter, detail: bytes, gpu: torch.device | None
    ) -> None:
        self._log, self._counter, self._detail, self._gpu = log, counter, detail, gpu
        self._entries: list[Entry] = []

    def __enter__(self) -> None:
        queue = stream_of(self._gpu) if self._gpu else 0
        self._entries.append(self._log.begin(self._counter, self._detail, queue))
        self._log.accept(self._entries[-1])

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        (self._log.fail if kind else self._log.end)(self._entries.pop())


class EngineCollectives:
    def __init__(self, probe: Probe, device: Callable[[], torch.device | None]) -> None:
        """`device` gives the one that the rank computes on, once it has one."""
        self._rank, self._world_size, self._device = probe.rank, probe.world_size, device
        self._recorder = probe.recorder
        self._known: dict[object, tuple[SeriesCounter, bytes, torch.device | None]] = {}

        def traced(name: str, ranks: tuple[int, ...] | None) -> None:
            """Runs once, as `torch.compile` traces. The compiled code will not pass here."""
            members = self._members(name, ranks)
            if self._recorder:
                counter, _, _ = self._series(probe.log, name, members)
                probe.log.lose_count(counter)
                fact = f"ctx.collective({name!r}) is inside code that torch.compile traces"
                probe.tell(fact, _WHEN_COMPILED)

        run_while_tracing(traced)
        self._traced = traced

    def __call__(
        self, name: str, ranks: Iterable[int] | None
    ) -> contextlib.AbstractContextManager[Any]:
        given = None if ranks is None else tuple(ranks)
        if is_dynamo_compiling():
            self._traced(name, given)
            return contextlib.nullcontext()
        if not self._recorder:
            self._members(name, given)
            return contextlib.nullcontext()
        log, graphs = self._recorder.log, self._recorder.graphs
        if not (isinstance(name, str) and (known := self._known.get((name, given)))):
            known = self._series(log, name, self._members(name, given))
            if known[0] is not log.uncounted:
                self._known[name, given] = known
        if graphs.capturing and graphs.capture(*known[:2]):
            return contextlib.nullcontext()
        return _Block(log, *known)

    def _members(self, name: object, ranks: tuple[int, ...] | None) -> Sequence[int]:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a collective's name must be text, not {name!r}")
        everyone = range(self._world_size)
        for rank in ranks or ():
            if type(rank) is not int or rank not in everyone:
                raise ValueError(f"ranks has {rank!r}, but the ranks are {ranges(everyone)}")
        if ranks is not None and self._rank not in ranks:
            raise ValueError(
                f"rank {self._rank} enters {name!r}, but is not in ranks={list(ranks)}"
            )
        return compact(everyone if ranks is None else sorted(set(ranks)))

    def _series(
        self, log: LogWriter, name: str, members: Sequence[int]
    ) -> tuple[SeriesCounter, bytes, torch.device | None]:
        """Each name counts apart: nothing says that an engine's kernels share one order."""
        device = self._device()
        gpu = device if device and device.type != "cpu" else None
        label = "world" if len(members) == self._world_size else f"ranks {ranges(members)}"
        key = key_of(ENGINE, name, members)
        made = Communicator(key, label, members, ENGINE, blocking=gpu is None)
        return log.collectives(made), encode_detail(name, engine=True), gpu


def record_method(
    owner: object,
    attribute: str,
    blocks: Blocks,
    name: str,
    ranks: tuple[int, ...],
    inside: threading.local,
) -> None:
    """Makes each call of an object's method a block, unless it is being traced.

    Of methods that share `inside` and call each other, only the outermost is one.
    """
    method = getattr(owner, attribute)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(inside, "is_set", False):
            return method(*args, **kwargs)
        inside.is_set = True
        try:
            with blocks(name, ranks):
                return method(*args, **kwargs)
        finally:
            inside.is_set = False

    setattr(owner, attribute, call)
