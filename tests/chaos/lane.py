"""Runs plans one after another in a caller process, strikes from outside, and looks for leftovers.

Everything that the caller starts inherits its scratch directory, which is how we know our own.
"""

import contextlib
import heapq
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.chaos import judge
from tests.chaos.plan import GENEROUS, Strike, draw

_ROOT = Path(__file__).parents[2]
# One thread count, so that one template serves every size of group.
ENVIRON = {"PYTHONPATH": str(_ROOT), "OMP_NUM_THREADS": "1"}
_SIGNALS = {
    "kill": signal.SIGKILL,
    "segfault": signal.SIGSEGV,
    "terminate": signal.SIGTERM,
    "interrupt": signal.SIGINT,
    "stop": signal.SIGSTOP,
    "pause": signal.SIGSTOP,
}
_RUN_LIMIT = 2 * GENEROUS
_SWEEP_LIMIT = 15.0
_MAX_AGENT_DESCRIPTORS = 24


class Result(NamedTuple):
    seed: int
    ending: str
    #: The strikes that found their target, and the kinds of fault that fired.
    struck: list[str]
    complaints: list[str]


class Lane:
    def __init__(self, cold_share, launcher="local"):
        self._cold_share, self._launcher = cold_share, launcher
        self._arguments = [str(cold_share), launcher]
        self._scratch = tempfile.TemporaryDirectory(prefix="coordinator-chaos-")
        self._home = Path(self._scratch.name).resolve()
        self._caller = None
        #: The pid of each rank that lives in an actor.
        self._hosts = {}

    def run(self, seed):
        plan = draw(seed, self._cold_share, self._launcher)
        if self._caller is None:
            self._start_caller()
        os.truncate(self._home / "log", 0)
        self._caller.stdin.write(b"%d\n" % seed)
        landed, moments = [], {}
        try:
            outcome = self._conduct(plan, landed, moments)
        except TimeoutError:
            outcome, problems = None, [f"hang after {list(moments)[-1:]}: {self._describe()}"]
        else:
            problems = list(self._judge(plan, landed, moments, outcome))
        struck = [
            f"{s.action} {'rank' if isinstance(s.target, int) else s.target}" for s, _ in landed
        ]
        fired = zip(plan.faults, outcome["fired"], strict=True) if outcome else ()
        struck += [f"planted {fault.kind}" for fault, did in fired if did]
        if problems:
            problems += [f"plan: {plan}", f"landed: {landed}", f"moments: {moments}"]
            problems.append("output: " + (self._home / "log").read_text(errors="replace")[-6000:])
        if problems or outcome is None:
            self._end_everything()
        return Result(seed, outcome["ending"] if outcome else "caller killed", struck, problems)

    def close(self):
        """What was left once the caller had closed its launcher."""
        try:
            if self._caller:
                self._caller.stdin.close()
            return self._wait_for(lambda: self._names(self._ours()))
        finally:
            self._end_everything()
            self._scratch.cleanup()

    def _start_caller(self):
        self._pipe, theirs = os.pipe()
        self._unread = b""
        command = [sys.executable, "-m", f"{__package__}.caller", str(theirs), *self._arguments]
        env = {**os.environ, **ENVIRON}
        with open(self._home / "log", "ab") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            self._caller = psutil.Popen(
                command, cwd=self._home, env=env, pass_fds=[theirs], **streams
            )
        os.close(theirs)

    def _conduct(self, plan, landed, moments):
        """The caller's outcome, or None if it died."""
        agenda, order, paused = [], itertools.count(), []
        deadline = time.monotonic() + _RUN_LIMIT
        try:
            while (now := time.monotonic()) < deadline:
                if agenda and agenda[0][0] <= now:
                    due = heapq.heappop(agenda)[2]
                    if not isinstance(due, Strike):
                        send_signal(due, signal.SIGCONT)
                    elif (victim := self._find(due.target)) and send_signal(
                        victim, _SIGNALS[due.action]
                    ):
                        landed.append((due, time.monotonic()))
                        if due.action == "pause":
                            paused.append(victim)
                            heapq.heappush(agenda, (now + due.seconds, next(order), victim))
                    continue
                message = self._read((agenda[0][0] if agenda else deadline) - now)
                if message is None or "ending" in message:
                    return message
                self._hosts = dict(message.get("hosts", self._hosts))
                if moment := message.get("moment"):
                    moments[moment] = message["at"]
                    for strike in (each for each in plan.failures if each.moment == moment):
                        heapq.heappush(agenda, (message["at"] + strike.delay, next(order), strike))
            raise TimeoutError
        finally:
            for victim in paused:
                send_signal(victim, signal.SIGCONT)

    def _read(self, timeout):
        """A message, an empty one if none came in time, or None once the caller is gone."""
        if b"\n" not in self._unread and select.select([self._pipe], [], [], timeout)[0]:
            if not (data := os.read(self._pipe, 1 << 16)):
                return None
            self._unread += data
        line, found, rest = self._unread.partition(b"\n")
        if not found:
            return {}
        self._unread = rest
        return json.loads(line)

    def _find(self, target):
        if target == "caller":
            return self._caller
        with contextlib.suppress(psutil.NoSuchProcess):
            if target in self._hosts:
                return psutil.Process(self._hosts[target])
            if (process := self._holder()) is None or target == "holder":
                return process
            return self._descendant(process, target)

    @staticmethod
    def _descendant(process, target):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = process.children(recursive=True)
            if target in ("keeper", "agent", "template"):
                # By descent, because a fresh fork still has its parent's name.
                for _ in range(("keeper", "agent", "template").index(target) + 1):
                    children = (each for each in family if each.ppid() == process.pid)
                    if (process := min(children, key=_age, default=None)) is None:
                        return None
                return process
            name = "coord-store" if target == "store" else f"coord-rank{target}"
            return next((each for each in family if each.name() == name), None)

    def _holder(self):
        """The keeper's parent."""
        return self._caller

    def _judge(self, plan, landed, moments, outcome):
        killed = {strike.target for strike, _ in landed if strike.action in ("kill", "stop")}
        if "caller" in killed:
            if outcome:
                self._caller.wait(_SWEEP_LIMIT)  # It had just reported.
        elif outcome is None:
            yield f"the caller died with status {self._caller.wait(_SWEEP_LIMIT)}"
        else:
            yield from judge.complaints(plan, landed, moments, outcome)
        if killed & {"agent", "keeper", "holder", "caller"} and (agent := self._find("agent")):
            send_signal(agent, signal.SIGCONT)  # A stop that came after the group's end.
        if left := self._wait_for(lambda: self._leftovers(landed)):
            yield f"left behind: {left}"
        if "caller" in killed:
            self._end_everything()

    def _leftovers(self, landed):
        names = self._names(each for each in self._ours() if each.pid != self._caller.pid)
        lethal = {strike.target for strike, _ in landed if strike.action == "kill"}
        kept = set() if lethal & {"caller", "holder", "agent", "keeper"} else judge.WARM
        if "template" in lethal:
            kept = kept - {"coord-template"}
        left = [name for name in names if name not in kept or names.count(name) > 1]
        with contextlib.suppress(psutil.NoSuchProcess):
            if (agent := self._find("agent")) and agent.num_fds() > _MAX_AGENT_DESCRIPTORS:
                left.append(f"{agent.num_fds()} descriptors in the agent")
        return left

    def _ours(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):  # A zombie has no directory.
                if os.readlink(f"/proc/{pid}/cwd") == str(self._home):
                    found.append(psutil.Process(pid))
        return found

    @staticmethod
    def _names(processes):
        names = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                names.append(process.name())
        return names

    @staticmethod
    def _wait_for(leftovers):
        deadline = time.monotonic() + _SWEEP_LIMIT
        while (left := leftovers()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return left

    def _describe(self):
        send_signal(self._caller, signal.SIGUSR1)  # It writes its stacks to the log.
        time.sleep(1)
        return [process.as_dict(["pid", "name", "status"]) for process in self._ours()]

    def _end_everything(self):
        self._wait_for(lambda: [send_signal(each, signal.SIGKILL) for each in self._ours()])
        if self._caller:
            self._caller.stdin.close()
            self._caller.wait()
            os.close(self._pipe)
            self._caller = None


def _age(process):
    return process.create_time(), process.pid


def send_signal(process, number):
    try:
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    return True
