"""Admits calls and streams to the supervised group, and knows which are still in flight."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from starlette.requests import Request

from ...control.api.group import Group
from ...control.supervision.calls import SupervisorCalls
from ...control.supervision.supervisor import ServedSupervisor
from ...model.errors import CoordinatorError
from ...model.status import Status
from ...model.text import nearest, shorten
from ...system.overrides import no_collection
from ..config.settings import ServiceSettings
from ..targets import parse_arguments
from ..worker import Method, WorkerFactory, list_methods
from .metrics import Metrics
from .replies import HttpError, read_body
from .results import ReplyRule


@dataclass(eq=False)
class HttpCall:
    """One request, from its first byte to its answer."""

    #: Set once the request is known to name a method, and about to go to the ranks.
    method: str = ""
    admitted: bool = False
    #: The ranks are done with it. It keeps its place in the queue until its client has the answer.
    answered: bool = False
    status: int = 200
    rule: ReplyRule = field(default_factory=ReplyRule)


class Admission:
    def __init__(self, supervisor: ServedSupervisor, settings: ServiceSettings) -> None:
        self.supervisor = supervisor
        self.settings = settings
        self.metrics = Metrics(supervisor, lambda: (self.status(), len(self.in_flight())))
        retries = settings.config.http.retries
        self._view = supervisor.options(retries=retries)
        if not (retries or settings.config.restart.standby):
            self._view = supervisor.pipelined()
        self._calls: set[HttpCall] = set()
        self._returned = asyncio.Event()
        self._open = True
        #: Held for the whole of a stream. Its waiters go in order.
        self._stream_turn = asyncio.Lock() if settings.config.http.serial_streams else None
        self._listing: tuple[Group, asyncio.Task[dict[str, Method]]] | None = None

    @property
    def worker(self) -> WorkerFactory:
        """That of the current group, which a reload changes."""
        return cast(WorkerFactory, self.supervisor.worker)

    def status(self) -> Status:
        status = self.supervisor.status()
        draining = status.state == "ready" and not self._open
        return dataclasses.replace(status, state="draining") if draining else status

    def in_flight(self) -> list[str]:
        return [call.method for call in self._calls if call.admitted and not call.answered]

    def group(self) -> Group:
        """The group that takes calls now. Raises a 503 if none does."""
        if not self._open:
            raise HttpError(503, "the service is shutting down")
        try:
            return self.supervisor.group
        except CoordinatorError as error:
            raise HttpError(503, str(error)) from None

    def stop_admitting(self) -> None:
        self._open = False

    async def emptied(self) -> None:
        while self.in_flight():
            self._returned.clear()
            await self._returned.wait()

    @contextlib.contextmanager
    def call(self) -> Iterator[HttpCall]:
        call = HttpCall()
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)

    @contextlib.contextmanager
    def answering(self, call: HttpCall) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            call.answered = True
            self._returned.set()
            self.metrics.requests.labels(call.method, call.status).inc()
            if call.admitted:
                self.metrics.latency.labels(call.method).observe(time.perf_counter() - began)

    async def admit(
        self, call: HttpCall, request: Request, *, streaming: bool
    ) -> tuple[SupervisorCalls, bytes]:
        """A view of the group to call, and the body. Raises a `HttpError` otherwise.

        The ranks parse the body again: parsed, it can take thirty times its size while it queues.
        """
        http, name = self.settings.config.http, request.path_params["name"]
        if len(self._calls) > http.max_queued:
            raise HttpError(503, f"{http.max_queued} calls are in flight already (http.max_queued)")
        method = _find(await self._methods(), name)
        call.method = name
        asked = request.query_params.get("reply_from")
        call.rule = ReplyRule.of(http, asked, self.settings.spec.world_size)
        body = await read_body(request, http)
        with no_collection():
            objection = _objection(name, method, body, streaming)
        if objection:
            raise objection
        # Asked again, since the body may have taken long. Nothing is awaited from here on, so a
        # shutdown either refuses this call or waits for it.
        self.group()
        recover = self.worker.recoverable()
        view = self._view.options(recover=recover, reply_from=call.rule.only_sender)
        call.admitted = True
        return view, body

    async def take_stream_turn(self, held: contextlib.ExitStack, left: asyncio.Future[Any]) -> None:
        """Under `serial_streams`, waits for it, but only until the client has `left`."""
        if self._stream_turn is None:
            return
        taking = asyncio.ensure_future(self._stream_turn.acquire())
        try:
            await asyncio.wait([taking, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not taking.cancel():
                held.callback(self._stream_turn.release)

    async def _methods(self) -> dict[str, Method]:
        """Asked once of each group, since a restart may have loaded new code."""
        group = self.group()
        if self._listing is None or self._listing[0] is not group:
            self._listing = group, asyncio.create_task(self._list_methods())
        try:
            return await asyncio.shield(self._listing[1])
        except CoordinatorError as error:
            raise HttpError(503, f"no group is ready: {error}".partition("\n")[0]) from None

    async def _list_methods(self) -> dict[str, Method]:
        spares = self.settings.config.restart.standby
        first, *others = await self.supervisor.ask(self._view.options(retries=spares), list_methods)
        return {name: first[name] for name in first if all(name in other for other in others)}


def _objection(name: str, method: Method, body: bytes, streaming: bool) -> HttpError | None:
    """Returned, since a traceback would keep the parsed body until the answer has been sent."""
    try:
        args, kwargs = parse_arguments(body)
    except ValueError as error:
        return HttpError(400, str(error))
    if method.generator and not streaming:
        return HttpError(400, f"{name} is a generator: use /stream/{name}")
    try:
        if method.signature is not None:
            method.signature.bind(*args, **kwargs)
    except TypeError as error:
        return HttpError(422, f"{method.usage(name)}: {shorten(str(error))}")
    return None


def _find(methods: dict[str, Method], name: str) -> Method:
    if name not in methods:
        name = shorten(name, 60)
        message = f"the worker serves no method {name!r}{nearest(name, methods)}"
        raise HttpError(404, message, methods=list(methods))
    return methods[name]
