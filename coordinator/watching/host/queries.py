"""Shows a watched job to `coordinator ps` and `coordinator inspect`."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Callable

from ...system import procfs
from ...wire.queries import serve_queries
from ..judging.hosts import OwnHost
from ..settings import VARIABLE


def _launchers(pid: int) -> list[int]:
    """The rank, and its ancestors as far up as they were started with the variable."""
    found = [pid]
    for ancestor in procfs.ancestors(pid)[1:]:
        if f"\0{VARIABLE}=" not in "\0" + procfs.read(f"/proc/{ancestor}/environ"):
            break
        found.append(ancestor)
    return found


def serve_live_view(
    host: OwnHost, answer: Callable[[str], Awaitable[bytes]]
) -> "asyncio.Task[None]":
    """Lists the job under the outermost command that leads to its first rank here."""

    async def reply(form: str, local: bool) -> AsyncGenerator[bytes, None]:
        related = [pid for member in host.members for pid in _launchers(member.pid)]
        yield json.dumps({"pid": os.getpid(), "ranks": related}).encode()
        yield await answer(form)

    role = f"watch{_launchers(host.members[0].pid)[-1]}"
    return asyncio.create_task(serve_queries(role, host.job.group, reply))
