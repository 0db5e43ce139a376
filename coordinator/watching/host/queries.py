"""Shows a watched job to `coordinator ps` and `coordinator inspect`."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Callable

from ...system import procfs
from ...wire.queries import serve_queries
from ..judging.hosts import OwnHost
from ..settings import VARIABLE


def _command_of(rank: int) -> int:
    """The outermost ancestor that was started with the variable, or else the rank itself.

    One in between may seem to lack it, since setting a process's title overwrites its variables.
    """
    ancestors = procfs.ancestors(rank)
    environs = ((pid, "\0" + procfs.read(f"/proc/{pid}/environ")) for pid in reversed(ancestors))
    return next((pid for pid, environ in environs if f"\0{VARIABLE}=" in environ), rank)


def serve_live_view(
    host: OwnHost, answer: Callable[[str], Awaitable[bytes]]
) -> "asyncio.Task[None]":
    """Lists the job under the outermost command that leads to its first rank here."""

    async def reply(form: str, local: bool) -> AsyncGenerator[bytes, None]:
        related = {pid for member in host.members for pid in procfs.ancestors(member.pid)}
        yield json.dumps({"pid": os.getpid(), "ranks": list(related)}).encode()
        yield await answer(form)

    role = f"watch{_command_of(host.members[0].pid)}"
    return asyncio.create_task(serve_queries(role, host.job.group, reply))
