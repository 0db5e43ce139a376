"""What a signal does to a command, whichever of the job's nodes it reaches first."""

import asyncio
import math
import signal
import time
from collections.abc import Collection, Coroutine
from functools import partial
from typing import Any

from ..control.engine.loop import CoordinatorLoop
from ..launchers.base import Launcher
from ..launchers.hosts.launcher import Hosts
from ..launchers.hosts.node import NodeClient
from ..model.errors import SpecError
from ..model.text import signal_name
from ..protocol.messages import SAME_SIGNAL_SECONDS
from ..system.executors import call_soon
from ..system.processes import FORWARDED_SIGNALS
from .exiting import INTERRUPTED, complain, exit_now, heeded

TORCHRUN_STOPS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_NOT_FOR_US = ("SIGKILL", "SIGSTOP", "SIGCHLD")


def read_signals(text: str) -> list[int]:
    """Those of `--signals-to-handle`, and the ones that are always passed on."""
    names = [f"SIG{name.strip().upper().removeprefix('SIG')}" for name in text.split(",")]
    for name in names:
        if name not in signal.Signals.__members__ or name in _NOT_FOR_US:
            raise SpecError(f"--signals-to-handle: {name!r} is no signal that can be handled")
    return heeded([*(signal.Signals[name] for name in names), *FORWARDED_SIGNALS])


class SignalRouter:
    """The first signal that asks for a stop ends the job, and the ranks get that same signal."""

    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers = numbers
        #: The group whose ranks run a script, once there is one.
        self.group: CoordinatorLoop | None = None
        #: Set once this command has joined another's job, which then decides.
        self.node: NodeClient | None = None
        self._hosts: Hosts | None = None
        self._stopped_by: int | None = None
        self._asked_here = False
        #: By signal that is passed on: when it last was, and the nodes that have told of it since.
        self._passed: dict[int, tuple[float, set[str | None]]] = {}

    def run(self, work: Coroutine[Any, Any, int]) -> int:
        """The status that `work` returns; or, if a signal cancels it, 128 plus its number."""

        async def watch() -> int:
            self._task = asyncio.create_task(work)
            for number in self._numbers:
                asyncio.get_running_loop().add_signal_handler(number, self._receive_own, number)
            await asyncio.wait([self._task])
            return 128 + (self._stopped_by or 0) if self._task.cancelled() else self._task.result()

        return asyncio.run(watch())

    def speak_for(self, launcher: Launcher) -> None:
        """Signals at the nodes that join it count too. Call it from the work, before they do."""
        if isinstance(launcher, Hosts):
            self._hosts = launcher
            launcher._on_signal = partial(call_soon, asyncio.get_running_loop(), self._receive)

    def _receive_own(self, number: int) -> None:
        if number == signal.SIGINT and self._asked_here:
            if self._hosts:
                self._hosts._end(INTERRUPTED)
            exit_now(INTERRUPTED)
        self._asked_here |= number not in FORWARDED_SIGNALS
        if self.node:
            self.node.signalled(number)
        else:
            self._receive(number, None)

    def _receive(self, number: int, node: str | None) -> None:
        what = signal_name(number) + (f" on {node or 'node 0'}" if self._hosts else "")
        if number in FORWARDED_SIGNALS:
            self._pass_on(number, node, what)
        elif self._stopped_by is None and self._task.cancel():
            self._stopped_by = number
            if self.group:
                self.group.stop(number)
            if self._hosts:
                self._hosts._exit_status = 128 + number
            self._announce(f"{what}: stopping the ranks")

    def _pass_on(self, number: int, node: str | None, what: str) -> None:
        since, nodes = self._passed.get(number, (-math.inf, set()))
        if node not in nodes and time.monotonic() - since < SAME_SIGNAL_SECONDS:
            nodes.add(node)
        elif self.group and self.group.status().state == "ready":
            self._passed[number] = time.monotonic(), {node}
            self.group.forward(number)
            self._announce(f"{what}: passed on to the ranks")
        else:
            self._announce(f"{what}: not passed on, since no script is running")

    def _announce(self, text: str) -> None:
        if self._hosts:
            self._hosts._tell_nodes(text)
        complain(text)
