"""Starts and stops a keeper and its agent on this machine."""

import contextlib
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..host import environment
from ..host.keeper import SWEEP_LIMIT
from ..host.spawn.template import TemplateSpec
from ..model.spec import GroupSpec, env_for
from ..protocol.messages import REAP_LIMIT, Launch, Location, RankSlot
from ..system import log
from ..system.boot import command
from ..system.processes import is_dumpable
from ..system.syscalls import memfd_create
from ..wire.auth import Endpoint, is_listening, listen
from .base import Host, Launcher


class AgentProcess:
    """Listens at once, on TCP at `host` or else on a Unix socket. Ends when this process does.

    It begins the imports for the launch that is `expected`. With `stdin`, its ranks get ours.
    """

    def __init__(
        self,
        host: str | None = None,
        expected: Launch | None = None,
        *,
        secret: bytes | None = None,
        stdin: bool = False,
    ) -> None:
        self.secret, self._owner = secret or os.urandom(32), os.getpid()
        with contextlib.ExitStack() as closing, contextlib.ExitStack() as on_error:
            listener, self.endpoint = listen(host)
            closing.enter_context(listener)
            self._keeper_socket, theirs = socket.socketpair()
            on_error.enter_context(self._keeper_socket)
            closing.enter_context(theirs)
            self._keeper_socket.send(self.secret)
            given, fds = [listener.fileno(), theirs.fileno()], []
            if expected:
                file = closing.enter_context(open(memfd_create("coordinator-launch"), "wb"))
                spec = TemplateSpec(expected.cwd, expected.path, expected.preload)
                pickle.dump((spec, environment.for_template(expected)), file)
                file.seek(0)
                given.append(file.fileno())
            for fd in given:  # A caller may have closed descriptors 0 to 2.
                fds.append(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3))
                closing.callback(os.close, fds[-1])
            self._process = subprocess.Popen(
                command("coordinator.host.keeper", os.getpid(), *fds),
                stdin=None if stdin and sys.__stdin__ else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if sys.__stderr__ is None else None,
                pass_fds=fds,
                start_new_session=True,
            )
            on_error.pop_all()
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        """Whether both are. A keeper outlives its agent for as long as it sweeps."""
        return self._process.poll() is None and is_listening(self.endpoint)

    def stop(self) -> tuple[int, ...]:
        """Sweep everything away, in bounded time. Returns the pids that would not die."""
        if os.getpid() != self._owner:  # A fork of the owner only lets go.
            self._process.poll()
            self._keeper_socket.close()
        if self._keeper_socket.fileno() < 0:
            return ()
        self._process.terminate()
        with contextlib.suppress(OSError):  # They have exited already.
            os.killpg(self.pid, signal.SIGCONT)
        report = b""
        with self._keeper_socket, log.ignoring("read the keeper's list of survivors", OSError):
            self._keeper_socket.settimeout(REAP_LIMIT + SWEEP_LIMIT)
            while part := self._keeper_socket.recv(1 << 16):
                report += part
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            report += b" %d" % self.pid
        return tuple(map(int, report.split()))


class BorrowedAgent(NamedTuple):
    """Another process's `AgentProcess` on this host, which that process stops."""

    endpoint: Endpoint
    secret: bytes
    #: The lender's variables, with which its template has begun. Ranks get these over our own, some
    #: of which our imports have changed since, as the template's do.
    environ: dict[str, str]

    @property
    def alive(self) -> bool:
        return is_listening(self.endpoint)

    def stop(self) -> tuple[int, ...]:
        return ()


AnyAgent = AgentProcess | BorrowedAgent


class AgentPool:
    """A launcher's idle agents on this host, which stay warm for as long as it `is_held`.

    An agent serves one group at a time, so that every orphan it inherits is that group's.
    """

    def __init__(self, launcher: Launcher, is_held: Callable[[], bool]) -> None:
        self._launcher, self._is_held, self._lock = launcher, is_held, threading.Lock()
        self.idle: list[AnyAgent] = []
        #: Whether ranks get this process's standard input.
        self.stdin = False

    def start_for(self, spec: GroupSpec) -> AgentProcess | None:
        """A new agent that has begun the imports for `spec`, unless the launcher never forks."""
        try:
            expected = expected_launch(spec, self._launcher)
            return expected and AgentProcess(expected=expected, stdin=self.stdin)
        except OSError:  # The start meets it again, and can report it.
            return None

    def warm_up(self, spec: GroupSpec) -> None:
        """Starts an agent for a group like `spec`, unless one is idle."""
        if not self.idle and (agent := self.start_for(spec)):
            self.give_back(agent)

    def take(self, spec: GroupSpec | None = None) -> AnyAgent:
        """An idle agent, or else a new one, which begins the imports for `spec` at once."""
        while True:
            with self._lock:
                agent = self.idle.pop() if self.idle else None
            if agent is None:
                return (spec and self.start_for(spec)) or AgentProcess(stdin=self.stdin)
            if agent.alive:
                return agent
            agent.stop()

    def give_back(self, agent: AnyAgent | None, *, broken: bool = False) -> tuple[int, ...]:
        """Keeps the agent or stops it, in bounded time. Returns the pids that would not die."""
        with self._lock:
            if agent and self._is_held() and not broken:
                self.idle.append(agent)
                return ()
        return agent.stop() if agent else ()

    def close(self) -> None:
        with self._lock:
            idle, self.idle = self.idle, []
        for agent in idle:
            agent.stop()


def current_directory() -> str | None:
    """Its name, unless it was deleted or this user can't get there, as after `sudo -u`."""
    try:
        return _enterable(os.getcwd())
    except FileNotFoundError:
        return None


def _enterable(path: str) -> str | None:
    return path if os.access(path, os.X_OK) else None


def inherited() -> tuple[dict[str, str], str | None, tuple[str, ...]]:
    """This process's environment, directory and import path, for its ranks."""
    path, cwd = tuple(entry for entry in sys.path if isinstance(entry, str)), current_directory()
    if cwd is None and is_dumpable():
        cwd = _enterable(f"/proc/{os.getpid()}/cwd")
    return dict(os.environ), cwd, path


def expected_launch(spec: GroupSpec, launcher: Launcher) -> Launch | None:
    """As far as imports go, the launch of this host's ranks, if they were the group of `spec`."""
    if launcher.start_method == "spawn":
        return None
    slots = [RankSlot(rank, env_for(spec, rank)) for rank in range(spec.world_size)]
    if (driver := spec.driver_rank) is not None:
        slots[driver] = slots[driver]._replace(location=Location.CALLER)
    place = tuple(slots), spec.world_size, 0, None, spec.interface
    how = tuple(launcher.preload), launcher.start_method, spec.timeouts.heartbeat
    return Launch(*place, *inherited(), *how)


def local_host(agent: AnyAgent, ranks: tuple[int, ...], address: str | None = None) -> Host:
    environ, cwd, path = inherited()
    environ |= agent.environ if isinstance(agent, BorrowedAgent) else {}
    name = socket.gethostname()
    return Host(name, agent.endpoint, agent.secret, ranks, environ, cwd, path, address)
