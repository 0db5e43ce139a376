"""Tells vLLM what happens to the group: its log, its front end and its engine."""

import logging
import math
import threading
import time
from collections.abc import Callable

from ..control.engine.events import is_reminder
from ..diagnosis.report.data import traceback_in
from ..model.errors import FailureKind, GroupError
from ..model.spec import BUILT_IN_PHASES
from ..model.status import Event
from ..model.text import name_ranks, printable
from .handover import SharedRecord

#: Under vLLM's logger, so that its level, format and handlers apply.
logger = logging.getLogger("vllm.coordinator")
_LONGEST_PAUSE = 60.0
_MORE_TIME = "To allow more time, raise VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS."


def _is_slow_close(error: GroupError) -> bool:
    """vLLM allows a shutdown only seconds, which freeing a large GPU may well exceed."""
    return error.kind == FailureKind.TIMEOUT and error.phase in ("drain", "close")


class Reporter:
    """An `on_event`."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._failed = False
        self._callback: Callable[[], None] | None = None
        self._began = self._remind_at = 0.0
        self._awaited = ""
        #: Whether a failure of the group ends the engine. If not, only `end_engine` does.
        self.is_final = True
        #: When the serving group was last said to make no progress, by `time.monotonic()`.
        self.reminded_at = -math.inf

    def on_failure(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._callback, failed = callback, self._failed
        if failed:
            callback()

    def __call__(self, event: Event) -> None:
        message = printable(event.message)
        if event.standby and event.error:
            logger.warning("A standby has failed: %s", event.error)
        elif event.standby:
            logger.debug("A standby's %s %s", event.kind, message)
        elif event.error and _is_slow_close(event.error):
            late = name_ranks(event.error.ranks) if event.error.ranks else "the ranks"
            logger.warning("Ended %s at the limit on a shutdown. %s", late, _MORE_TIME)
        elif event.error:
            self._fail(event.error)
        elif is_reminder(event):
            self.reminded_at = time.monotonic() if event.kind == "waiting" else self.reminded_at
            logger.warning("%s", "\n  ".join([message, *map(printable, event.details)]))
        elif event.kind == "waiting":
            self._remind(event.phase, message, event.time)
        elif event.kind in ("notice", "straggler"):
            logger.warning("%s", message)
        elif event.kind == "phase_started":
            self._began, self._awaited = event.time, ""
        elif event.kind == "phase_finished" and event.phase not in BUILT_IN_PHASES[1:-1]:
            logger.info("Phase %r took %s", event.phase, message)
        else:
            logger.debug("%s %s", event.kind, message)

    def _remind(self, phase: str | None, message: str, now: float) -> None:
        """A load takes minutes, so this speaks up only as the time doubles or other ranks lag."""
        awaited, elapsed = message.partition(":")[0], now - self._began
        if awaited != self._awaited or now >= self._remind_at:
            self._awaited, self._remind_at = awaited, now + min(elapsed, _LONGEST_PAUSE)
            logger.info("After %.0f s in phase %r: %s", elapsed, phase, message)

    def end_engine(self, error: GroupError) -> None:
        """Gives the report to the front end, and tells the engine."""
        self._hand_over(error.to_dict())
        self._tell_the_engine()

    def _hand_over(self, report: object) -> None:
        if record := SharedRecord.find("report", self._engine):
            record.write(report)

    def _tell_the_engine(self) -> None:
        with self._lock:
            self._failed, callback = True, self._callback
        if callback:
            callback()

    def _fail(self, error: GroupError) -> None:
        report, is_final = error.to_dict(), self.is_final
        if is_final:  # Ahead of the log, which may block.
            self._hand_over(report)
        try:
            trace = map(printable, traceback_in(report).splitlines())
            logger.error("%s", "\n".join([str(error), *trace]))
        finally:
            if is_final:
                self._tell_the_engine()
