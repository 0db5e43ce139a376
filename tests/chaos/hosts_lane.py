"""A lane with two more nodes, which are started again when they exit, as a scheduler would."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

from tests.chaos import judge
from tests.chaos.lane import ENVIRON, Lane, send_signal
from tests.chaos.plan import NODES, OnNode
from tests.support import free_address, wait_until


class HostsLane(Lane):
    def __init__(self, cold_share, launcher):
        super().__init__(cold_share, launcher)
        self._nodes = {}
        self._access = [free_address(), str(self._home / "token")]
        self._arguments += self._access
        (self._home / "token").write_text(os.urandom(16).hex())

    def close(self):
        if self._caller:  # A node that has not joined would go on waiting.
            self._restart_nodes()
            wait_until(lambda: all(node.net_connections() for node in self._nodes.values()))
        return super().close()

    def _restart_nodes(self):
        address, token = self._access
        for number in range(1, NODES):
            if number not in self._nodes or self._nodes[number].poll() is not None:
                command = [sys.executable, "-m", "coordinator", "join", address]
                command += [f"--token-file={token}", f"--node-rank={number}"]
                with open(self._home / "log", "ab") as log:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                    env = {**os.environ, **ENVIRON}
                    self._nodes[number] = psutil.Popen(command, cwd=self._home, env=env, **streams)

    def _read(self, timeout):
        self._restart_nodes()
        return super()._read(min(timeout, 0.05))

    def _find(self, target):
        if isinstance(target, OnNode):
            node = self._nodes[target.node]
            return node if target.process == "command" else self._descendant(node, target.process)
        if target == "store" or isinstance(target, int):
            found = (self._descendant(each, target) for each in self._commands())
            return next(filter(None, found), None)
        return super()._find(target)

    def _commands(self):
        return [self._caller, *self._nodes.values()]

    def _judge(self, plan, landed, moments, outcome):
        for strike, _ in landed:  # A stop that came after the group's end.
            if isinstance(strike.target, OnNode) and (victim := self._find(strike.target)):
                send_signal(victim, signal.SIGCONT)
        yield from super()._judge(plan, landed, moments, outcome)

    def _leftovers(self, landed):
        """A live command may keep one warm set. After the caller's death, none may."""
        commands, ours = self._commands(), self._ours()
        left = [each for each in ours if each.pid not in {command.pid for command in commands}]
        if not any((strike.target, strike.action) == ("caller", "kill") for strike, _ in landed):
            for command in commands:
                with contextlib.suppress(psutil.NoSuchProcess):
                    warm = {each.name(): each for each in command.children(recursive=True)}
                    left = [each for each in left if each not in map(warm.get, judge.WARM)]
        return self._names(left)

    def _end_everything(self):
        super()._end_everything()
        for node in self._nodes.values():
            node.wait()
