"""Answers `coordinator ps` and `inspect` on this host: by the caller if it can, or else alone."""

import asyncio
import itertools
import json
import os
import socket
from collections.abc import AsyncGenerator, Callable

from ..diagnosis.questions import INSPECTION_TAIL, Depth, Inspect
from ..diagnosis.report.activity import Activity
from ..diagnosis.report.inspection import Inspection
from ..observer.observer import Observer
from ..protocol import messages as m
from ..system.executors import in_thread
from ..wire.queries import CALLER_LIMIT
from .uplink import Uplink

_ALONE = "the caller is stopped, cut off or holds its GIL, so this is what one host sees"


class QueryRelay:
    def __init__(self, group: str, uplink: Uplink, observer: Observer) -> None:
        self._group, self._uplink, self._observer = group, uplink, observer
        self._ids = itertools.count()
        self._open: dict[int, Callable[[bytes], None]] = {}
        self.world_size = 0

    def hear(self, answer: m.QueryAnswer) -> None:
        if put := self._open.get(answer.id):
            put(answer.json)

    async def answer(self, form: str, local: bool) -> AsyncGenerator[bytes, None]:
        yield json.dumps({"pid": os.getpid(), "ranks": list(self._observer.pids.values())}).encode()
        yield (None if local else await self._ask_caller(form)) or await self._alone(form)

    async def _ask_caller(self, form: str) -> bytes | None:
        number, parts = next(self._ids), asyncio.Queue[bytes]()
        self._open[number] = parts.put_nowait
        try:
            self._uplink.send(m.Query(number, form))
            await asyncio.wait_for(parts.get(), CALLER_LIMIT)
            return await asyncio.wait_for(parts.get(), m.QUERY_LIMIT)
        except TimeoutError:
            return None
        finally:
            del self._open[number]

    def _activity(self) -> Activity:
        pids = self._observer.pids
        hosts = dict.fromkeys(pids, socket.gethostname())
        known = Activity(self._group, "unknown", "idle", self.world_size, note=_ALONE)
        known = known._replace(hosts=hosts, pids=pids)
        if (oldest := self._uplink.oldest_step()) is None:
            return known
        step, seconds = oldest
        if not m.Action.CALL <= step.action <= m.Action.SCRIPT:
            return known._replace(phase=step.name, seconds=seconds)
        script = step.action == m.Action.SCRIPT
        return known._replace(phase="call", call=step.name, seconds=seconds, is_script=script)

    async def _alone(self, form: str) -> bytes:
        if form == "summary":
            return json.dumps(self._activity().summary()).encode()
        request = Inspect(0, Depth.LIVE, True, None if form == "trace" else INSPECTION_TAIL)
        evidence = {seen.rank: seen for seen in await self._observer.examine(request)}
        found = Inspection(evidence, self._activity())
        return await in_thread("query", lambda: found._render(form))
