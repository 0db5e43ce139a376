"""The HTTP routes."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...model.errors import CallError, GroupError
from ..targets import JsonGenerator, JsonMethod
from .access import AccessControl
from .admission import Admission, HttpCall
from .live import LiveView
from .page import page
from .replies import HttpError, json_reply

#: Seconds of silence after which a stream sends a comment, so that no proxy takes it for dead.
_KEEP_ALIVE = 5.0
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


def build_app(admission: Admission, live: LiveView) -> ASGIApp:
    async def home(request: Request) -> Response:
        return page()

    async def livez(request: Request) -> Response:
        return json_reply({"alive": True})

    async def readyz(request: Request) -> Response:
        # Open to anyone, so it says nothing of why.
        status = admission.status()
        ready = status.state == "ready"
        data = {"ready": ready, "state": status.state, "phase": status.phase}
        return json_reply(data, 200 if ready else 503)

    async def status(request: Request) -> Response:
        await live.next_failure(request.query_params.get("after", ""))
        last_error = admission.supervisor.last_error
        extras = {
            "worker": admission.worker.reference,
            "restarts": admission.supervisor.restarts,
            "recorded": admission.settings.spec.record,
            "in_flight": len(admission.in_flight()),
            "last_error": last_error and last_error.to_dict(),
            **live.history(),
            **live.outlook(),
        }
        return json_reply(admission.status().to_dict() | extras)

    async def inspect(request: Request) -> Response:
        evidence = request.query_params.get("evidence") not in ("0", "false")
        return Response(await live.inspection(evidence=evidence), media_type="application/json")

    async def metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(admission.metrics.registry), headers={"Content-Type": kind})

    routes = [
        Route("/call/{name}", _CallRoute(admission), methods=["POST"]),
        Route("/stream/{name}", _StreamRoute(admission), methods=["POST"]),
        Route("/", home),
        *(Route(f"/{view.__name__}", view) for view in (livez, readyz, status, inspect, metrics)),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    settings = admission.settings
    return AccessControl(app, token=settings.token, host=settings.config.http.host)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = "GET /, /livez, /readyz, /status, /inspect, /metrics; POST /call/NAME, /stream/NAME"
    reply = HttpError(error.status_code, f"{error.detail}. The routes are {routes}").reply()
    reply.headers.update(error.headers or {})
    return reply


class _CallRoute:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admission.call() as call:
            with self._admission.answering(call):
                try:
                    reply = await self._answer(call, Request(scope, receive), send)
                except (HttpError, CallError, GroupError) as error:
                    reply = _refuse(call, error).reply()
            if reply is not None:
                await _send_whole(reply, send)

    async def _answer(self, call: HttpCall, request: Request, send: Send) -> Response | None:
        # A client that leaves keeps its place in the queue, since the ranks still have the work.
        view, body = await self._admission.admit(call, request, streaming=False)
        results = await view.call(JsonMethod(call.method), body)
        return Response(call.rule.body(results), media_type="application/json")


class _StreamRoute(_CallRoute):
    async def _answer(self, call: HttpCall, request: Request, send: Send) -> None:
        view, body = await self._admission.admit(call, request, streaming=True)
        left = asyncio.ensure_future(request.receive())  # Only a disconnect follows the body.
        stream, turn = view.stream(JsonGenerator(call.method), body), contextlib.ExitStack()

        async def in_its_turn() -> AsyncGenerator[Any, None]:
            await self._admission.take_stream_turn(turn, left)
            if not left.done():
                async for item in stream:
                    yield item

        items = in_its_turn()
        try:
            async with contextlib.aclosing(_events(call, items)) as events:
                # The status waits for the first event, so that a rejected request gets its 4xx.
                event: bytes | None = await anext(events)
                start = {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
                await send(start)
                while event and await self._deliver(event, send) and not left.done():
                    event = await anext(events, None)
        finally:
            left.cancel()
            with turn:
                await items.aclose()
                with contextlib.suppress(CallError, GroupError):  # The stream has told of it.
                    await stream.aclose()
        if event is None:
            await send({"type": "http.response.body"})

    async def _deliver(self, event: bytes, send: Send) -> bool:
        """False if the client has stopped reading."""
        try:
            async with asyncio.timeout(self._admission.settings.config.http.client_timeout):
                await send({"type": "http.response.body", "body": event, "more_body": True})
        except (TimeoutError, OSError):
            return False
        return True


async def _send_whole(reply: Response, send: Send) -> None:
    """Returns when little of it is left in our buffers, since the last send waits for that."""
    start = {"status": reply.status_code, "headers": reply.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    await send({"type": "http.response.body"})


async def _events(call: HttpCall, items: AsyncIterator[Any]) -> AsyncGenerator[bytes, None]:
    """Raises what comes before the first event; after it, an error is the last event."""
    begun = False
    try:
        while True:
            item = asyncio.ensure_future(anext(items, None))
            try:
                while not (await asyncio.wait([item], timeout=_KEEP_ALIVE))[0]:
                    yield b": waiting\n\n"
                    begun = True
            finally:
                item.cancel()
                await asyncio.gather(item, return_exceptions=True)
            if (results := item.result()) is None:
                break
            yield b"data: %b\n\n" % call.rule.body(results)
            begun = True
    except (HttpError, CallError, GroupError) as error:
        if not begun:
            raise
        http_error = _refuse(call, error)
        data = json.dumps({**http_error.data, "status": http_error.status})
        yield b"event: error\ndata: %b\n\n" % data.encode()
    else:
        yield b"event: end\ndata: {}\n\n"


def _refuse(call: HttpCall, error: HttpError | CallError | GroupError) -> HttpError:
    http_error = error if isinstance(error, HttpError) else HttpError.of(error)
    call.status = http_error.status
    return http_error
