"""Bounds what one rank has sent another that has not started there yet."""

import threading

from ...model.errors import CallError
from . import limits


class Credit:
    """Both totals only grow, so a lost or repeated acknowledgement does no harm."""

    def __init__(self, receiver: int) -> None:
        self._receiver = receiver
        self._lock = threading.RLock()  # A signal handler may send while its thread waits.
        self._changed = threading.Condition(self._lock)
        #: The owner adds each message's cost, under a lock of its own.
        self.charged = 0
        self._freed = 0
        self._closed = False

    @property
    def owed(self) -> int:
        return self.charged - self._freed

    def restore(self, freed: int) -> None:
        with self._lock:
            if freed > self._freed:
                self._freed = freed
                self._changed.notify_all()

    def check_hard_limit(self) -> None:
        if self.owed >= limits.HARD_LIMIT:
            raise CallError(
                f"{self.owed >> 20} MiB of messages are waiting to start on rank {self._receiver}, "
                f"and the limit is {limits.HARD_LIMIT >> 20} MiB. A handler is never made to wait: "
                "pace it with peers.call, or send from outside a handler."
            )

    def wait_for_credit(self, timeout: float) -> None:
        """Gives up only after `timeout` seconds in which the receiver started nothing."""
        if self.owed < limits.WINDOW:
            return
        with self._lock:
            while self.owed >= limits.WINDOW and not self._closed:
                woken = self._changed.wait(min(timeout, threading.TIMEOUT_MAX))
                if not woken and self.owed >= limits.WINDOW:
                    raise CallError(
                        f"rank {self._receiver} has started none of the messages queued for it "
                        f"in {timeout:g} s (Timeouts.collective)"
                    )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
