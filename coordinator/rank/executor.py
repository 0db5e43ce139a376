"""Runs the user's code, plain or async, on a rank's main thread."""

import asyncio
import contextvars
import inspect
import select
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from ..diagnosis.digests import Mark
from ..diagnosis.evidence import CommSummary, Failed, Recovery
from ..model.errors import Diagnosis, Unanimous
from ..model.text import nearest
from ..protocol.messages import Action, Done, Step
from ..wire.error_origin import is_device_error, is_out_of_memory, lost_peer
from ..wire.exceptions import capture
from ..wire.serialization import deserialize, serialize
from .autograd_modes import AutogradModes
from .context import RankContext
from .deferred import LateAnswer
from .summaries import CallSummaries

Recover = tuple[type[BaseException], ...]
_END = object()
_GENERATORS = (GeneratorType, AsyncGeneratorType)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _recovery(error: Exception, recover: Recover) -> Recovery:
    # If it is the group's own store that has failed, the agent says so.
    if not recover or lost_peer(error, stores=()) or isinstance(error, Diagnosis):
        return Recovery.NONE
    if isinstance(error, recover):
        return Recovery.IN_STEP
    fatal = lost_peer(error) or is_device_error(error) or is_out_of_memory(error)
    return Recovery.UNANIMOUS if Unanimous in recover and not fatal else Recovery.NONE


class _OpenStream(NamedTuple):
    items: Any
    recover: Recover
    #: Each item of an async generator is made in a new task, but all in one context.
    context: contextvars.Context
    modes: AutogradModes


class StepExecutor:
    def __init__(self, ctx: RankContext, comms: Callable[[], CallSummaries]) -> None:
        self._ctx, self._comms = ctx, comms
        #: Made for the first coroutine and then kept, since the worker's objects are bound to it.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: dict[int, _OpenStream] = {}
        self._built_worker = False
        self.past_worker_phase = threading.Event()

    def finish(self, result: Any, context: contextvars.Context | None = None) -> Any:
        """`result`, awaited if it has to be."""
        if result is None or not inspect.isawaitable(result):
            return result
        if self._loop is None:
            self._loop = asyncio.SelectorEventLoop()
        if context is not None:
            result = self._loop.create_task(_awaited(result), context=context)
        return self._loop.run_until_complete(result)

    def idle_until_readable(self, sock: socket.socket) -> None:
        """Keeps the worker's background tasks running between steps."""
        if loop := self._loop:
            readable = loop.create_future()
            loop.add_reader(sock, lambda: None if readable.done() else readable.set_result(None))
            try:
                loop.run_until_complete(readable)
            finally:
                loop.remove_reader(sock)
        else:
            # A thread that waits in recv is also woken, for nothing, when its own answer is read.
            poller = select.poll()
            poller.register(sock, select.POLLIN)
            poller.poll()

    def current_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._loop

    def resolve(self, target: str | Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(target, str):
            return partial(target, self._ctx)
        worker = self._ctx.worker
        if worker is None:
            raise AttributeError(f"there is no method {target!r}: this group has no worker")
        method: Callable[..., Any] | None = getattr(worker, target, None)
        if not callable(method):
            others = (name for name in dir(worker) if name != target and not name.startswith("_"))
            hint = nearest(target, others)
            raise AttributeError(f"{type(worker).__name__} has no method {target!r}{hint}")
        return method

    def resolve_for_peer(self, target: Any) -> Callable[..., Any]:
        """A faster rank may message our worker before it is built. The phase has a deadline."""
        unbuilt = isinstance(target, str) and self._ctx.worker is None
        if unbuilt and not self.past_worker_phase.wait(3):
            self._ctx._notice(f"a message for {target!r} waits until this rank's worker is built")
            self.past_worker_phase.wait()
        return self.resolve(target)

    def marks(self) -> tuple[Mark, ...]:
        return self._comms().marks()

    def run_phase(self, step: Step) -> None:
        """The user's function for this phase, if there is one."""
        if step.payload is not None:
            result = deserialize(step.payload)(self._ctx)
            if step.name == "worker":
                # A worker that merely defines __await__ is not waiting to be built.
                built = self.finish(result) if asyncio.iscoroutine(result) else result
                self._ctx.worker, self._built_worker = built, True
            else:
                self.finish(result)
        if step.name == "worker":
            self.past_worker_phase.set()

    def run_call(self, step: Step) -> Done | Failed | LateAnswer:
        """Raises whatever the group can't survive."""
        rank, comms = self._ctx.rank, self._comms()
        try:
            work, recover = self._prepare(step)
        except Exception as error:
            return Failed(rank, step.id, capture(error), Recovery.SKIPPED)
        before = comms.counts()
        try:
            value = self.finish(work())
        except Exception as error:
            if not (recovery := _recovery(error, recover)):
                raise
            comm = comms.since(before, counted=True)
            if step.ranks and comms.awaits_outsiders(before, step.ranks):
                raise
            return Failed(rank, step.id, capture(error), recovery, comm)
        comm = comms.since(before, counted=bool(recover))
        marks = comms.marks()
        if step.action == Action.CALL and isinstance(value, Future):
            late = LateAnswer(value, partial(self._from_future, step, value, recover, comm, marks))
            return late.make() if value.done() else late
        return self._answer(step, value, recover, comm, marks)

    def _from_future(
        self,
        step: Step,
        future: Future[Any],
        recover: Recover,
        comm: CommSummary | None,
        marks: tuple[Mark, ...],
    ) -> Done | Failed:
        """On whichever thread completed it."""
        # `comm` ends where the target returned. What a thread did since may be this call's too.
        if not self._comms().only_steps_communicate():
            comm = comm._replace(unproven=True) if recover and comm else comm
            marks += self._comms().marks()
        try:
            value = future.result()
        except Exception as error:
            if not (recovery := _recovery(error, recover)):
                raise
            return Failed(self._ctx.rank, step.id, capture(error), recovery, comm)
        return self._answer(step, value, recover, comm, marks)

    def _answer(
        self,
        step: Step,
        value: Any,
        recover: Recover,
        comm: CommSummary | None,
        marks: tuple[Mark, ...],
    ) -> Done | Failed:
        rank = self._ctx.rank
        try:
            if step.action == Action.OPEN:
                self._open(step, value, recover)
            elif value is _END:
                return Done(rank, step.id, None, comm, True, marks)
            elif type(value) in _GENERATORS:
                raise TypeError(f"{step.name!r} gives a generator; iterate over it with stream()")
            elif value is not None and (step.reply is None or rank in step.reply):
                return Done(rank, step.id, serialize(value, "borrow"), comm, False, marks)
        except Exception as error:
            if is_device_error(error):  # Copying a result is where a kernel's error first shows.
                raise
            if step.action != Action.OPEN:
                error.add_note(f"The result of {step.name!r} can't be pickled.")
            return Failed(rank, step.id, capture(error), Recovery.IN_STEP, comm)
        finally:
            if comm and comm.partners and step.action in (Action.OPEN, Action.NEXT):
                self._has_communicated(step.id if step.action == Action.OPEN else step.payload)
        return Done(rank, step.id, None, comm, False, marks)

    def _prepare(self, step: Step) -> tuple[Callable[[], Any], Recover]:
        if step.action == Action.SHUT:
            return partial(self._shut, step.payload), ()
        if step.action == Action.NEXT:
            stream = self._streams[step.payload]
            return partial(self._next, stream), stream.recover
        target, args, kwargs, recover = deserialize(step.payload)
        return partial(self.resolve(target), *args, **kwargs), recover

    def _open(self, step: Step, value: object, recover: Recover) -> None:
        if not isinstance(value, Iterator | AsyncIterator):
            raise TypeError(f"{step.name!r} returned a {type(value).__name__}, not a generator")
        context = contextvars.copy_context()
        self._streams[step.id] = _OpenStream(value, recover, context, AutogradModes())

    def _has_communicated(self, number: int) -> None:
        if stream := self._streams.get(number):
            listed = tuple(kind for kind in stream.recover if kind is not Unanimous)
            self._streams[number] = stream._replace(recover=listed)

    def _next(self, stream: _OpenStream) -> Any:
        with stream.modes.resumed():
            if isinstance(stream.items, AsyncIterator):
                return self.finish(anext(stream.items, _END), stream.context)
            return next(stream.items, _END)

    def _shut(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            items = stream.items
            if close := getattr(items, "aclose", None) or getattr(items, "close", None):
                with stream.modes.resumed():
                    self.finish(close(), stream.context)

    def close_worker(self) -> None:
        for stream in list(self._streams):
            self._shut(stream)
        if self._built_worker and callable(close := getattr(self._ctx.worker, "close", None)):
            self.finish(close())

    def close(self) -> None:
        loop, self._loop = self._loop, None
        if loop and not loop.is_running():
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            loop.close()
