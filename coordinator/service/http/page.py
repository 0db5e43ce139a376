"""The status page: one file, with no data in it, that polls `/status` and `/inspect`."""

import base64
import functools
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse


def page(*, locked: bool = False) -> HTMLResponse:
    """A browser can't send a token when it opens an address, so the 401 is the page too."""
    html, policy = _load()
    challenge = {"WWW-Authenticate": "Bearer"} if locked else {}
    headers = {"Content-Security-Policy": policy, **challenge}
    return HTMLResponse(html, 401 if locked else 200, headers)


@functools.cache
def _load() -> tuple[str, str]:
    """The page, and a policy that lets nothing run or load but its own script and style."""
    html = resources.files("coordinator.service.http").joinpath("page.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join([*rules, "form-action 'none'", "base-uri 'none'"])
