"""What `/inspect` and the status page show: the group now, and its past failures."""

import asyncio
import json
from collections import deque
from typing import Any

from ...control.supervision.supervisor import ServedSupervisor
from ...diagnosis.report.inspection import Inspection
from ...model.errors import GroupError
from ...system.executors import in_thread

_MOST_FAILURES = 10


class LiveView:
    def __init__(self, supervisor: ServedSupervisor) -> None:
        self._supervisor = supervisor
        self._asking: asyncio.Task[Inspection] | None = None
        #: The latest first.
        self.failures: deque[dict[str, Any]] = deque(maxlen=_MOST_FAILURES)

    def record(self, error: GroupError, time: float, *, standby: bool) -> None:
        facts = {"time": time, "kind": error.kind.value, "ranks": list(error.ranks)}
        facts |= {"standby": standby}
        self.failures.appendleft(facts | {"summary": error.summary, "text": str(error)})

    async def inspection(self, *, evidence: bool) -> str:
        """As JSON. However many ask, the ranks get one question at a time."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._supervisor.inspect())
        found = await asyncio.shield(self._asking)
        render = found.to_dict if evidence else found._overview
        standbys = [each.to_dict() for each in self._supervisor.standbys]
        return await in_thread("inspect", lambda: json.dumps(render() | {"standbys": standbys}))
