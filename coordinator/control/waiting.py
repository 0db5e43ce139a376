"""The two ways to wait for the coordinator: on the caller's loop, or by blocking its thread."""

import asyncio
import queue
from collections.abc import Callable
from functools import partial

import anyio

from ..protocol.commands import Resolve
from .courier import wake
from .desk import Sink
from .driver import Driver

#: Hands a sink to the driver, and returns its ticket.
Ask = Callable[[Sink], int | None]


async def answer(driver: Driver, ask: Ask) -> Resolve | None:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Resolve | None] = loop.create_future()
    ticket = ask(partial(wake, loop, future))
    try:
        return await future
    except BaseException:
        if ticket is not None:
            driver.desk.forget(ticket)
        raise


def answer_blocking(driver: Driver, ask: Ask) -> Resolve | None:
    box: queue.SimpleQueue[Resolve | None] = queue.SimpleQueue()
    ticket = ask(box.put)
    try:
        return box.get()
    except BaseException:
        if ticket is not None:
            driver.desk.forget(ticket)
        raise


def asking_abort(driver: Driver, reason: str) -> Ask:
    return partial(driver.request, lambda machine, now, _: machine.abort(now, reason))


def despite_interruption(driver: Driver, ask: Ask) -> None:
    """Wait for the group's end, which `ask` brings about. A Ctrl-C cuts the grace short."""
    try:
        answer_blocking(driver, ask)
    except BaseException:
        driver.hasten()
        answer_blocking(driver, ask)
        raise


async def despite_cancellation(driver: Driver, ask: Ask) -> None:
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
                    driver.hasten()
    if cancelled:
        raise cancelled
