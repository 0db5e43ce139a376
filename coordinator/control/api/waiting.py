"""The two ways to wait for the coordinator: on the caller's loop, or by blocking its thread."""

import asyncio
import queue
from collections.abc import Callable
from functools import partial

import anyio

from ...protocol.commands import Resolve
from ...system.executors import wake
from ..engine.loop import CoordinatorLoop
from ..engine.pending import OnAnswer

#: Hands a callback to the coordinator's loop, and returns the request's id.
Ask = Callable[[OnAnswer], int | None]


async def answer(coordinator: CoordinatorLoop, ask: Ask) -> Resolve | None:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Resolve | None] = loop.create_future()
    request_id = ask(partial(wake, loop, future))
    try:
        return await future
    except BaseException:
        coordinator.forget(request_id)
        raise


def answer_blocking(coordinator: CoordinatorLoop, ask: Ask) -> Resolve | None:
    box: queue.SimpleQueue[Resolve | None] = queue.SimpleQueue()
    request_id = ask(box.put)
    try:
        return box.get()
    except BaseException:
        coordinator.forget(request_id)
        raise


def despite_interruption(coordinator: CoordinatorLoop, ask: Ask) -> None:
    """Wait for the group's end, which `ask` brings about. A Ctrl-C cuts the grace short."""
    try:
        answer_blocking(coordinator, ask)
    except BaseException:
        coordinator.skip_grace()
        answer_blocking(coordinator, ask)
        raise


async def despite_cancellation(coordinator: CoordinatorLoop, ask: Ask) -> None:
    """Wait for the group's end, which `ask` brings about in bounded time. Then let a cancel in."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Resolve | None] = loop.create_future()
    ask(partial(wake, loop, ended))
    cancelled: BaseException | None = None
    with anyio.CancelScope(shield=True):
        while not ended.done():
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError as error:
                cancelled = error
                # As after a second Ctrl-C, when `asyncio.run` cancels what the first has cancelled.
                if (task := asyncio.current_task()) and task.cancelling() > 1:
                    coordinator.skip_grace()
    if cancelled:
        raise cancelled
