"""Watches for Ray's notice that it will remove a node of a running group."""

import asyncio
import time
from collections.abc import Callable, Mapping

import anyio
from ray.exceptions import RayError

from ...model.text import name_ranks
from ...system.executors import SerialExecutor
from ..base import Host
from .connection import Connection
from .private import draining_nodes

_INTERVAL = 1.0


async def watch_draining(
    connection: Connection,
    executor: SerialExecutor,
    hosts: Mapping[str, Host],
    tell: Callable[[str, str], None],
) -> None:
    """Calls `tell` once for each node of `hosts` that drains, with its id and a message."""

    def ask() -> Mapping[str, float | None]:
        try:
            return draining_nodes() if connection.is_current else {}
        except (RayError, OSError):  # Whether Ray itself is lost is for other watches to say.
            return {}

    untold = dict(hosts)
    while untold:
        await anyio.sleep(_INTERVAL)
        for node, deadline in (await asyncio.wrap_future(executor.submit(ask))).items():
            if host := untold.pop(node, None):
                left = f" in {max(deadline - time.time(), 0):.0f} s" if deadline else ""
                where = f"{host.name} ({name_ranks(host.ranks)})"
                tell(node, f"Ray is draining {where}, which may be removed{left}")
