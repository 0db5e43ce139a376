"""How an engine's ranks are doing, published for its front end. It needs no vLLM."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

from ...model.errors import FailureKind
from ...system.threads import daemon_thread
from ..groups import WorkerGroup
from ..handover import SharedRecord
from ..options import in_vllms_terms
from ..reporting import Reporter, logger
from .replacements import Standby

_INTERVAL = 0.5
_END_A_HANG = "To have a hang ended sooner, set Timeouts.stall."


class PublishedStatus(TypedDict):
    #: By the kind of the failure.
    restarts: dict[str, int]
    paused_seconds: float
    failed_requests: int
    #: By rank, for the group that serves.
    waited: list[float]
    standby_ready: bool
    is_healthy: bool


class EngineStatus:
    """The engine's thread changes it."""

    def __init__(self, group: WorkerGroup, reporter: Reporter, unhealthy_after: float) -> None:
        self.group, self._reporter, self._unhealthy_after = group, reporter, unhealthy_after
        self.standby: Standby | None = None
        self.restarts = Counter[FailureKind](dict.fromkeys(FailureKind, 0))
        self.failed_requests = 0
        #: The seconds of the pauses that have ended, and when the present one began.
        self._pauses = 0.0, math.inf
        self._closed = threading.Event()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        earlier, began = self._pauses = self._pauses[0], time.monotonic()
        try:
            yield
        finally:
            self._pauses = earlier + time.monotonic() - began, math.inf

    def snapshot(self) -> PublishedStatus:
        """A step that is only long is healthy. One that has drawn a reminder may be a hang."""
        (earlier, paused_at), group, now = self._pauses, self.group, time.monotonic()
        stepping_since = group.stepping_since
        stuck_since = stepping_since if self._reporter.reminded_at > stepping_since else math.inf
        return PublishedStatus(
            restarts={kind.value: count for kind, count in self.restarts.items()},
            paused_seconds=earlier + max(now - paused_at, 0),
            failed_requests=self.failed_requests,
            waited=[each.waited for each in group.status().ranks],
            standby_ready=bool(self.standby and self.standby.is_ready),
            is_healthy=now - min(paused_at, stuck_since) < self._unhealthy_after,
        )

    def publish(self, record: SharedRecord, slot: int) -> None:
        """From now on, until `close`."""

        def run() -> None:
            record.put(slot, last := self.snapshot())
            while not self._closed.wait(_INTERVAL):
                record.put(slot, now := self.snapshot())
                if last["is_healthy"] and not now["is_healthy"]:
                    self._explain_health()
                last = now

        daemon_thread("status", run).start()

    def _explain_health(self) -> None:
        if math.isfinite(self._pauses[1]):
            what, advice = "a restart of the ranks", "It recovers when they are ready."
        else:
            what, advice = "a step", in_vllms_terms(_END_A_HANG)
        logger.error(
            "Health fails, since %s has taken %g s. %s", what, self._unhealthy_after, advice
        )

    def close(self) -> None:
        """Ends the groups too."""
        self._closed.set()
        if self.standby:
            self.standby.close()
        self.group.close()
