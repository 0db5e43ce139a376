"""Answers `coordinator ps` and `inspect`, asked directly or through an agent on any host."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Callable

from ...diagnosis.report.activity import Activity
from ...diagnosis.report.inspection import Inspection
from ...protocol.commands import Send
from ...protocol.messages import Query, QueryAnswer
from ...system import log
from ...system.executors import in_thread
from ...wire.queries import serve_queries


class QueryHandler:
    """Used on the coordinator's loop, which runs while the caller's is blocked."""

    def __init__(
        self,
        activity: Callable[[], Activity],
        inspect: Callable[[bool], Awaitable[Inspection]],
        owner: int | None,
    ) -> None:
        self._activity, self._inspect, self._owner = activity, inspect, owner
        self._relayed: set[asyncio.Task[None]] = set()

    async def serve(self, group: str) -> None:
        await serve_queries("caller", group, self._answer)

    def relay(self, host: int, query: Query, send: Callable[[Send], None]) -> None:
        async def answer() -> None:
            with log.ignoring("answer a query", Exception):
                async with contextlib.aclosing(self._answer(query.form, False)) as parts:
                    async for part in parts:
                        send(Send((host,), QueryAnswer(query.id, part)))

        self._relayed.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._relayed.discard)

    async def _answer(self, form: str, local: bool) -> AsyncGenerator[bytes, None]:
        yield json.dumps({"pid": os.getpid(), "owner": self._owner}).encode()
        if form == "summary":
            yield json.dumps(self._activity().summary()).encode()
        else:
            found = await self._inspect(form == "trace")
            # On a thread, so that a large group's text holds up no call.
            yield await in_thread("query", lambda: found._render(form))
