"""The stacks of suspended coroutines, which no thread's stack shows."""

import asyncio
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from ...diagnosis.operations import Stack
from .frames import describe_frame

_MOST = 20


class Tasks(NamedTuple):
    #: Where the coroutine that the loop was started for is suspended.
    main: Stack = ()
    others: tuple[tuple[str, Stack], ...] = ()
    #: A task or a timer may yet run.
    alive: bool = False


def _chain(awaited: object) -> Iterator[FrameType]:
    """Outermost first. `Task.get_stack` gives only that one."""
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)


def _ends_the_run(task: "asyncio.Task[object]") -> bool:
    callbacks = getattr(task, "_callbacks", None) or ()
    return any(getattr(call, "__name__", "") == "_run_until_complete_cb" for call, _ in callbacks)


def suspended(loop: asyncio.AbstractEventLoop | None, *, sources: bool) -> Tasks:
    """What waits on the main thread's loop. Safe from another thread."""
    if loop is None:
        return Tasks()
    tasks, running = asyncio.all_tasks(loop), asyncio.current_task(loop)
    main: Stack = ()
    others: list[tuple[str, Stack]] = []
    for task in tasks - {running}:
        own = _ends_the_run(task)
        if own or len(others) < _MOST:
            stack = tuple(describe_frame(frame, sources) for frame in _chain(task.get_coro()))
            if own:
                main = stack
            else:
                others.append((task.get_name(), stack))
    timers = any(not timer.cancelled() for timer in list(getattr(loop, "_scheduled", ())))
    return Tasks(() if running else main, tuple(sorted(others)), bool(tasks) or timers)
