"""Admits calls and streams to the supervised group, and knows which are still in flight."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from ..control.group import Group
from ..control.supervisor import Supervisor
from ..protocol.errors import CoordinatorError
from ..protocol.status import Status
from ..protocol.text import nearest, shorten
from ..rank.frames import no_collection
from .metrics import Metrics
from .replies import Refusal, read_body
from .settings import Settings
from .targets import parse_arguments
from .worker import Method


@dataclass(eq=False)
class Ticket:
    """One request, from its first byte to its answer."""

    #: Set once the request is known to name a method, and about to go to the ranks.
    method: str = ""
    admitted: bool = False
    #: The ranks are done with it. It keeps its place in the queue until its client has the answer.
    answered: bool = False
    status: int = 200


class Desk:
    def __init__(self, supervisor: Supervisor, settings: Settings) -> None:
        self.supervisor = supervisor
        self.settings = settings
        self.metrics = Metrics(lambda: (self.status(), supervisor.restarts, len(self.in_flight())))
        self._tickets: set[Ticket] = set()
        self._returned = asyncio.Event()
        self._open = True
        self._listing: tuple[Group, asyncio.Task[dict[str, Method]]] | None = None

    def status(self) -> Status:
        status = self.supervisor.status()
        draining = status.state == "ready" and not self._open
        return dataclasses.replace(status, state="draining") if draining else status

    def in_flight(self) -> list[str]:
        return [
            ticket.method for ticket in self._tickets if ticket.admitted and not ticket.answered
        ]

    def group(self) -> Group:
        """The group that takes calls now. Raises a 503 if none does."""
        if not self._open:
            raise Refusal(503, "the service is shutting down")
        try:
            return self.supervisor.group
        except CoordinatorError as error:
            raise Refusal(503, str(error)) from None

    def stop_admitting(self) -> None:
        self._open = False

    async def emptied(self) -> None:
        while self.in_flight():
            self._returned.clear()
            await self._returned.wait()

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        ticket = Ticket()
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)

    @contextlib.contextmanager
    def answering(self, ticket: Ticket) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            ticket.answered = True
            self._returned.set()
            self.metrics.requests.labels(ticket.method, ticket.status).inc()
            if ticket.admitted:
                self.metrics.latency.labels(ticket.method).observe(time.perf_counter() - began)

    async def admit(
        self, ticket: Ticket, request: Request, *, streaming: bool
    ) -> tuple[Any, bytes]:
        """A view of the group to call, and the body. Raises a `Refusal` otherwise.

        The ranks parse the body again: parsed, it can take thirty times its size while it queues.
        """
        http, name = self.settings.config.http, request.path_params["name"]
        if len(self._tickets) > http.max_queued:
            raise Refusal(503, f"{http.max_queued} calls are in flight already (http.max_queued)")
        method = _find(await self._methods(), name)
        ticket.method = name
        body = await read_body(request, http)
        with no_collection():
            objection = _objection(name, method, body, streaming)
        if objection:
            raise objection
        # Asked again, since the body may have taken long. Nothing is awaited from here on, so a
        # shutdown either refuses this call or waits for it.
        view = self.group().options(recover=self.settings.worker.recoverable())
        ticket.admitted = True
        return view, body

    async def _methods(self) -> dict[str, Method]:
        """Asked once of each group, since a restart may have loaded new code."""
        group = self.group()
        if self._listing is None or self._listing[0] is not group:
            self._listing = group, asyncio.create_task(self._list_methods(group))
        try:
            return await asyncio.shield(self._listing[1])
        except CoordinatorError as error:
            raise Refusal(503, f"no group is ready: {error}".partition("\n")[0]) from None

    async def _list_methods(self, group: Group) -> dict[str, Method]:
        first, *others = await group.call(self.settings.worker.list_methods)
        return {name: first[name] for name in first if all(name in other for other in others)}


def _objection(name: str, method: Method, body: bytes, streaming: bool) -> Refusal | None:
    """Returned, since a traceback would keep the parsed body until the answer has been sent."""
    try:
        args, kwargs = parse_arguments(body)
    except ValueError as error:
        return Refusal(400, str(error))
    if method.generator and not streaming:
        return Refusal(400, f"{name} is a generator: use /stream/{name}")
    try:
        if method.signature is not None:
            method.signature.bind(*args, **kwargs)
    except TypeError as error:
        return Refusal(422, f"{method.usage(name)}: {shorten(str(error))}")
    return None


def _find(methods: dict[str, Method], name: str) -> Method:
    if name not in methods:
        name = shorten(name, 60)
        message = f"the worker serves no method {name!r}{nearest(name, methods)}"
        raise Refusal(404, message, methods=list(methods))
    return methods[name]
