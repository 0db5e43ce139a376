"""Counts how often each step reaches vLLM's model runner. It needs no vLLM.

The count shows a skipped or an extra step whatever kernels the ranks communicate with. The engine
compares it once every rank has answered, which is in time to withhold the output. But ranks that
are out of step may hang or crash first, and the wrong one would be blamed. So a rank also reports
what it can prove sooner.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...model.errors import Diagnosis, FailureKind
from ...rank.context import RankContext

_FORWARD, _SAMPLE = "execute_model", "sample_tokens"
#: Of the pipeline's group. A later stage that repeats a step waits there, short of its runner.
_RECEIVE, _SEND = "irecv_tensor_dict", "isend_tensor_dict"


class PassCounter:
    def __init__(self, ctx: RankContext, worker: Any, pipeline: Any) -> None:
        """`worker` is vLLM's, and `pipeline` its group of stages. Either may lack a method."""
        self._ctx, self._worker = ctx, worker
        self._extras = ctx.state[ExtraPasses] = ExtraPasses(ctx)
        self._calls: Counter[str] = Counter()
        self._hooks: dict[str, Callable[..., Any]] = {}
        #: The methods whose steps have reached the runner before. A worker may do without it.
        self._proven: set[str] = set()
        self._is_in_forward = False
        for name in (_FORWARD, _SAMPLE):
            self._hook(getattr(worker, "model_runner", None), name)
        for name in (_RECEIVE, _SEND):
            self._hook(pipeline, name)

    def _hook(self, owner: Any, name: str) -> None:
        if not hasattr(owner, name):
            return
        own = vars(owner).get(name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._calls[name] += 1
            if self._is_in_forward and self._calls[name] == 2:
                self._extras.begun(is_unusual=_FORWARD in self._proven)
            # The class's method is looked up now, since a program may patch it at any time.
            method = own or getattr(type(owner), name).__get__(owner)
            return method(*args, **kwargs)

        self._hooks[name] = counted
        setattr(owner, name, counted)

    def count(self, method: str, step: Callable[[], Any], *, has_tokens: bool) -> tuple[Any, int]:
        """Runs a step of the worker's `method`, for its output and its number of passes."""
        self._calls.clear()
        self._is_in_forward = method == _FORWARD
        try:
            output = step()
        finally:
            self._is_in_forward = False
        passes = self._calls[_SAMPLE if method == _SAMPLE else _FORWARD]
        if has_tokens and passes:
            self._proven.add(method)
        elif has_tokens and method in self._proven and self._is_hooked(method):
            # The scheduler sends only what has changed, so a runner that misses a step is lost.
            # It counts as a deadlock, which it is when no further step is queued.
            message = (
                f"rank {self._ctx.rank} skipped the step, in which the others need it\n"
                f"its worker returned from {method} without calling the model runner"
            )
            raise Diagnosis(message, FailureKind.DEADLOCK, [self._ctx.rank])
        if method == _FORWARD:
            self._extras.step_ended()
        return output, passes

    def _is_hooked(self, method: str) -> bool:
        runner = getattr(self._worker, "model_runner", None)
        return getattr(runner, method, None) is self._hooks[method]


class ExtraPasses:
    """Names a rank that alone begins a second pass in one step.

    A worker may run two on every rank, so the rank can't tell by itself. Nor can it wait to be
    told, or finish that pass. It sends word to the others, and one that ends the step after a
    single pass reports it.
    """

    def __init__(self, ctx: RankContext) -> None:
        self._ctx = ctx
        self._lock = threading.Lock()
        #: The number of steps that have ended, which is also that of the current one.
        self._step = 0
        #: The first step in which this rank began a second pass.
        self._own: int | None = None
        #: The step and the rank of each that the others have begun.
        self._heard: list[tuple[int, int]] = []

    def begun(self, *, is_unusual: bool) -> None:
        """Only the first is announced. If the group outlives it, it is this worker's habit."""
        if self._own is not None:
            return
        self._own = self._step
        if is_unusual:
            for rank in range(self._ctx.world_size):
                if rank != self._ctx.rank:
                    self._ctx.peers.send(rank, _hear, self._step, self._ctx.rank)

    def step_ended(self) -> None:
        with self._lock:
            self._step += 1
            self._judge()

    def hear(self, step: int, rank: int) -> None:
        """On a handler's thread."""
        with self._lock:
            self._heard.append((step, rank))
            self._judge()

    def _judge(self) -> None:
        for step, rank in self._heard:
            if step < self._step and (self._own is None or self._own > step):
                message = (
                    f"rank {rank} began a second pass through the model in one step, "
                    f"which rank {self._ctx.rank} ended without one"
                )
                raise Diagnosis(message, FailureKind.MISMATCH, [rank])
        self._heard = [(step, rank) for step, rank in self._heard if step >= self._step]


def _hear(ctx: RankContext, step: int, rank: int) -> None:
    ctx.state[ExtraPasses].hear(step, rank)
