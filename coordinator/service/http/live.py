"""What `/inspect` and the status page show: the group now, and its past failures."""

import asyncio
import contextlib
import json
import weakref
from collections import deque
from typing import Any

from ...control.supervision.supervisor import ServedSupervisor
from ...diagnosis.report.inspection import Inspection
from ...model.errors import GroupError
from ...model.status import Event
from ...system.executors import in_thread

_MOST_FAILURES = 10
#: Less than proxies usually allow.
_LONGEST_WAIT = 25.0


class LiveView:
    def __init__(self, supervisor: ServedSupervisor) -> None:
        self._supervisor = supervisor
        self._asking: asyncio.Task[Inspection] | None = None
        #: The latest first.
        self._failures: deque[dict[str, Any]] = deque(maxlen=_MOST_FAILURES)
        self._recorded: weakref.WeakSet[GroupError] = weakref.WeakSet()
        self._count = 0
        self._takeover: dict[str, Any] | None = None
        self._news, self._is_closed = asyncio.Event(), False

    def record(self, error: GroupError, time: float, *, standby: bool) -> None:
        if error not in self._recorded:
            self._recorded.add(error)
            facts = {"time": time, "kind": error.kind.value, "ranks": list(error.ranks)}
            facts |= {"standby": standby, "summary": error.summary, "text": str(error)}
            self._failures.appendleft(facts)
            self._count += 1
            self._wake()

    def note_takeover(self, event: Event) -> None:
        self._takeover = {"time": event.time, "group": event.group, "text": event.message}

    def close(self) -> None:
        """The service ends, so those who wait get their last answer."""
        self._is_closed = True
        self._wake()

    def history(self) -> dict[str, Any]:
        return {"failures": list(self._failures), "failure_count": self._count}

    def outlook(self) -> dict[str, Any]:
        return self._supervisor.outlook() | {"last_takeover": self._takeover}

    async def next_failure(self, known: str) -> None:
        """Waits a while if `known` is the count of failures so far.

        A service that gives up is gone within moments. A page that only polled would miss why.
        """
        if known == str(self._count) and not self._is_closed:
            with contextlib.suppress(TimeoutError):  # The page asks again.
                await asyncio.wait_for(self._news.wait(), _LONGEST_WAIT)

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def inspection(self, *, evidence: bool) -> str:
        """As JSON. However many ask, the ranks get one question at a time."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._supervisor.inspect())
        found = await asyncio.shield(self._asking)
        render = found.to_dict if evidence else found._overview
        outlook = self.outlook()
        return await in_thread("inspect", lambda: json.dumps(render() | outlook))
