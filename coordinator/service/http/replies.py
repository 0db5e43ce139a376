"""How requests are read, and how refusals are written."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ...control.supervision.loop import NoGroup
from ...model.errors import CallError, GroupError
from ...model.text import shorten
from ...wire.exceptions import RemoteError
from ..config.schema import HttpTable
from ..targets import Rejected

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def json_reply(data: Mapping[str, Any], status: int = 200) -> Response:
    # Escaped to ASCII, because an exception's text may hold a lone surrogate.
    return Response(json.dumps(data), status, _HEADERS.get(status), "application/json")


class HttpError(Exception):
    """An answer other than 200."""

    def __init__(self, status: int, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.status = status
        self.data = {"error": message, **fields}

    @classmethod
    def of(cls, error: CallError | GroupError) -> "HttpError":
        if isinstance(error, GroupError):
            return cls(500, f"the group failed: {error.summary}", report=error.to_dict())
        if not error.errors:
            return cls(503 if isinstance(error, NoGroup) else 500, str(error))
        errors = {str(rank): _describe(cause) for rank, cause in sorted(error.errors.items())}
        return cls(422, next(iter(errors.values())), errors=errors)

    def reply(self) -> Response:
        return json_reply(self.data, self.status)


def _describe(error: BaseException) -> str:
    text = shorten(str(error), 2000)
    if isinstance(error, Rejected | RemoteError):
        return text.removeprefix("Rejected: ")
    return f"{type(error).__name__}: {text}"


async def read_body(request: Request, http: HttpTable) -> bytes:
    try:
        async with asyncio.timeout(http.client_timeout):
            body = await _read_body(request, http.max_body)
    except (TimeoutError, ClientDisconnect):
        limit = f"{http.client_timeout:g} s (http.client_timeout)"
        raise HttpError(408, f"the body did not arrive within {limit}") from None
    return body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}"


async def _read_body(request: Request, limit: int) -> bytes:
    size = int(request.headers.get("content-length", 0))
    body = bytearray()
    if size <= limit:
        async for chunk in request.stream():
            body += chunk
            if (size := len(body)) > limit:
                break
    if size > limit:
        raise HttpError(413, f"the body is over the limit of {limit:d} bytes (http.max_body)")
    return bytes(body)
