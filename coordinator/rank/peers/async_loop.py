"""The one event loop that a rank's async handlers share."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from ...system.executors import call_soon
from ...system.threads import daemon_thread
from .jobs import HandlerJob
from .messages import LocalEnd
from .thread_progress import ThreadClock


class AsyncHandlerLoop:
    """Not the rank's side loop, which must answer even while a handler blocks this one."""

    def __init__(self, local: LocalEnd) -> None:
        self._enter_thread, self._fail = local.enter_thread, local.fail
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._clock: ThreadClock | None = None
        self.thread = daemon_thread("peer-async", self._run)
        self.thread.start()

    def start(self, job: HandlerJob, coroutine: Coroutine[Any, Any, None]) -> None:
        """Returns after its first step, so that it starts before any handler sent after it."""
        stepped = threading.Event()

        def begin() -> None:
            self._loop.call_soon(self._enter_thread)
            # The loop runs these three in a row: the task's first step is the middle one.
            self._loop.call_soon(setattr, job, "clock", self._clock)
            task = self._loop.create_task(coroutine)
            self._loop.call_soon(stepped.set)
            self._tasks.add(task)
            task.add_done_callback(self._ended)

        call_soon(self._loop, begin)
        while not stepped.wait(0.1) and self.thread.is_alive():
            pass

    def close(self) -> None:
        call_soon(self._loop, self._stop.set)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._fail(error)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                self._clock = ThreadClock()
                runner.run(self._stop.wait())
        except BaseException as error:
            self._fail(error)
