"""Gives events to the log and to `on_event`, in order and off the coordinator's thread."""

import logging
import sys
import time
from typing import Any

from ...model.errors import GroupError
from ...model.status import Event
from ...model.text import printable
from ...protocol.commands import Emit
from ...system.executors import SerialExecutor
from .plan import StartPlan
from .printer import say_dated

_logger = logging.getLogger("coordinator")
_logger.addHandler(logging.NullHandler())
#: Past this, a slow listener misses progress events, of which ranks can make any number.
_MOST_QUEUED = 10_000
_LEVELS = {"failed": logging.ERROR, "phase_started": logging.DEBUG}
_LEVELS |= {"notice": logging.WARNING, "straggler": logging.WARNING, "takeover": logging.WARNING}


def _structlog() -> Any:
    """The module, if the program has configured it."""
    if "structlog" not in sys.modules:
        return None
    import structlog  # Waits for another thread's import of it to end.

    return structlog if structlog.is_configured() else None


def _log(level: int, text: str, **fields: Any) -> None:
    if structlog := _structlog():
        name = logging.getLevelName(level).lower()
        getattr(structlog.get_logger("coordinator"), name)(text, **fields)
    else:
        _logger.log(level, "%s", text, exc_info=fields.pop("exc_info", None), extra=fields)


def _log_is_unread() -> bool:
    unhandled = not (_structlog() or _logger.handlers[1:] or logging.root.handlers)
    return unhandled and _logger.isEnabledFor(logging.WARNING)


def is_reminder(event: Event) -> bool:
    """Whether it says that a started group makes no progress, or shows ranks that are at odds."""
    if event.kind == "notice":
        return bool(event.details)
    return event.kind == "waiting" and event.phase in ("call", "close")


def say_reminder(event: Event) -> None:
    say_dated("\n  ".join(map(printable, [f"[coordinator] {event.message}", *event.details])))


class EventDispatcher:
    def __init__(self, plan: StartPlan) -> None:
        self._group, self._lease, self._on_event = plan.settings.group, plan.lease, plan.on_event
        self.executor = SerialExecutor("events")

    def record(self, emit: Emit, error: GroupError | None = None) -> None:
        if emit.kind == "progress" and self.executor.queued > _MOST_QUEUED:
            return
        kind, phase, rank, message, details = emit
        group, standby = self._group, self._lease.standby
        event = Event(kind, time.time(), phase, rank, message, error, details, group, standby)
        self.executor.put(lambda: self._deliver(event))

    def _deliver(self, event: Event) -> None:
        fields = {"group": self._group, "phase": event.phase, "rank": event.rank}
        fields |= {"standby": True} if event.standby else {}
        text = f"{event.kind}: {printable(event.message)}" if event.message else event.kind
        level = _LEVELS.get(event.kind, logging.INFO)
        if is_reminder(event):
            level, text = logging.WARNING, "\n  ".join([text, *map(printable, event.details)])
        try:
            try:
                _log(level, text, kind=event.kind, **fields)
                if is_reminder(event) and self._on_event is None and _log_is_unread():
                    say_reminder(event)
            finally:
                if self._on_event is not None:
                    self._on_event(event)
        except BaseException as error:
            _logger.error("delivering an event raised", exc_info=error, extra=fields)
