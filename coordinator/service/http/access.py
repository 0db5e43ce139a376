"""Decides who may ask for what, before any route sees the request."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .page import page
from .replies import HttpError

_OPEN = ("/livez", "/readyz", "/metrics")


class AccessControl:
    def __init__(self, app: ASGIApp, *, token: str | None, host: str) -> None:
        self._app = app
        self._token = None if token is None else token.encode()
        self._names = ("localhost", host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                marks = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
                MutableHeaders(scope=message).update(marks)
            await send(message)

        answer = self._objection(scope) or self._app
        await answer(scope, receive, send_marked)

    def _objection(self, scope: Scope) -> Response | None:
        headers, reads = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        if reads and scope["path"] in _OPEN:
            return None
        # A browser marks every POST with these, and a page can't remove them. Ours sends none.
        if not reads and ("origin" in headers or "sec-fetch-site" in headers):
            return HttpError(403, "calls from web pages are refused").reply()
        if self._token is None:
            # A page can point its own site's name at 127.0.0.1, but it still sends that name.
            if self._is_local(headers.get("host", "localhost")):
                return None
            return HttpError(403, "without http.token_file, Host must be a loopback name").reply()
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(offered.strip().encode("latin-1"), self._token)
        if matches and scheme.lower() == "bearer":
            return None
        if reads and scope["path"] == "/":
            return page(locked=True)
        return HttpError(401, "send the token as 'Authorization: Bearer TOKEN'").reply()

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
