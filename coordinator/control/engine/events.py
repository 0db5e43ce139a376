"""Gives events to the log and to `on_event`, in order and off the coordinator's thread."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from ...model.errors import GroupError
from ...model.status import Event
from ...model.text import printable
from ...protocol.commands import Emit
from ...system.executors import SerialExecutor

_logger = logging.getLogger("coordinator")
_logger.addHandler(logging.NullHandler())
#: Past this, a slow listener misses progress events, of which ranks can make any number.
_MOST_QUEUED = 10_000
_LEVELS = {"failed": logging.ERROR, "notice": logging.WARNING, "phase_started": logging.DEBUG}


def _log(level: int, text: str, **fields: Any) -> None:
    """Through structlog if the program has configured it, and otherwise through `logging`."""
    if "structlog" in sys.modules:
        import structlog

        if structlog.is_configured():
            name = logging.getLevelName(level).lower()
            getattr(structlog.get_logger("coordinator"), name)(text, **fields)
            return
    _logger.log(level, "%s", text, exc_info=fields.pop("exc_info", None), extra=fields)


class EventDispatcher:
    def __init__(self, group: str, on_event: Callable[[Event], object] | None) -> None:
        self._group, self._on_event = group, on_event
        self.executor = SerialExecutor("events")

    def record(self, emit: Emit, error: GroupError | None = None) -> None:
        if emit.kind == "progress" and self.executor.queued > _MOST_QUEUED:
            return
        event = Event(emit.kind, time.time(), emit.phase, emit.rank, emit.message, error)
        self.executor.put(lambda: self._deliver(event))

    def _deliver(self, event: Event) -> None:
        fields = {"group": self._group, "phase": event.phase, "rank": event.rank}
        text = f"{event.kind}: {printable(event.message)}" if event.message else event.kind
        try:
            try:
                _log(_LEVELS.get(event.kind, logging.INFO), text, kind=event.kind, **fields)
            finally:
                if self._on_event is not None:
                    self._on_event(event)
        except BaseException as error:
            _logger.error("delivering an event raised", exc_info=error, extra=fields)
