"""What a signal does to a command, whichever of the job's nodes it reaches first."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any

from ..control.engine.loop import CoordinatorLoop
from ..launchers.base import Launcher
from ..launchers.hosts.coordinating import CoordinatingNode
from ..launchers.hosts.launcher import Hosts, coordinating_node
from ..launchers.hosts.messages import News
from ..launchers.hosts.node import NodeClient
from ..model.text import signal_name
from ..protocol.messages import SAME_SIGNAL_SECONDS
from ..system.executors import call_soon
from ..system.processes import FORWARDED_SIGNALS
from .exits import FAILED, INTERRUPTED, exit_now


class SignalRouter:
    """Runs a command's work under its signals, and alone decides the exit status of every node.

    The first signal that asks for a stop ends the job, and the ranks get that same signal.
    """

    def __init__(self, numbers: Collection[int], tell: Callable[[str], None]) -> None:
        self._numbers, self._tell = numbers, tell
        #: The group whose ranks run a script, once there is one.
        self.group: CoordinatorLoop | None = None
        #: Set once this command has joined another's job, which then decides.
        self.client: NodeClient | None = None
        self._node: CoordinatingNode | None = None
        self._stopped_by = 0
        self._asked_here = False
        #: By signal that is passed on: when it last was, and the nodes that have told of it since.
        self._passed: dict[int, tuple[float, set[str | None]]] = {}

    def run(self, work: Coroutine[Any, Any, int]) -> int:
        """The status that `work` returns; or, if a signal cancels it, 128 plus its number."""

        async def watch() -> int:
            self._task, status = asyncio.create_task(work), FAILED
            for number in self._numbers:
                asyncio.get_running_loop().add_signal_handler(number, self._receive_own, number)
            try:
                await asyncio.wait([self._task])
                status = 128 + self._stopped_by if self._task.cancelled() else self._task.result()
            finally:
                self._end_nodes(status)
            return status

        return asyncio.run(watch())

    def speak_for(self, launcher: Launcher) -> None:
        """The nodes that join it share our signals and our status. Call it before they can join."""
        if isinstance(launcher, Hosts):
            self._node = node = coordinating_node(launcher)
            node.on_signal = partial(call_soon, asyncio.get_running_loop(), self._receive)
            node.ends_with_group = False

    def announce(self, text: str) -> None:
        """Tells the user, here and on every node that has joined."""
        if self._node and self._node.server:
            self._node.server.broadcast(News(text))
        self._tell(text)

    def _end_nodes(self, status: int) -> None:
        if self._node:
            self._node.end(status)

    def _receive_own(self, number: int) -> None:
        if number == signal.SIGINT and self._asked_here:
            self._end_nodes(INTERRUPTED)
            exit_now(INTERRUPTED)
        self._asked_here |= number not in FORWARDED_SIGNALS
        if self.client:
            self.client.signalled(number)
        else:
            self._receive(number, None)

    def _receive(self, number: int, node: str | None) -> None:
        what = signal_name(number) + (f" on {node or 'node 0'}" if self._node else "")
        if number in FORWARDED_SIGNALS:
            self._pass_on(number, node, what)
        elif not self._stopped_by and self._task.cancel():
            self._stopped_by = number
            if self.group:
                self.group.stop(number)
            self.announce(f"{what}: stopping the ranks")

    def _pass_on(self, number: int, node: str | None, what: str) -> None:
        since, nodes = self._passed.get(number, (-math.inf, set()))
        if node not in nodes and time.monotonic() - since < SAME_SIGNAL_SECONDS:
            nodes.add(node)
        elif self.group and self.group.status().state == "ready":
            self._passed[number] = time.monotonic(), {node}
            self.group.forward(number)
            self.announce(f"{what}: passed on to the ranks")
        else:
            self.announce(f"{what}: not passed on, since no script is running")
