"""Runs the command of `--no-python`, and stands between the agent and the Python inside it.

The rank's process stays, as the command's parent. A Python among its descendants attaches to it
on beginning `init_process_group` (see `wrapped.py`), and is observed in the rank's place.
"""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from ...diagnosis.evidence import Failed, RankError, RankView
from ...diagnosis.operations import Frame
from ...diagnosis.questions import Hello, Inspect, Viewed
from ...model.text import printable, signal_name
from ...protocol.messages import Forward
from ...system import local_socket, processes, procfs
from ...system.executors import call_soon
from ...system.syscalls import is_same_user, peer_of, pidfd_open, pidfd_send_signal
from ...wire.channel import Channel
from ..context import RankContext
from ..link import AgentLink
from .exec_calls import RankState
from .wrapped import VARIABLE, Attach, PythonEnded, socket_name

#: The user is told after this long if no Python has attached.
_UNATTACHED = 60.0
_AGENT_LIMIT = 5.0
#: For a Python that has raised to be rid of its threads.
_THREADS_LIMIT = 10.0
_NOT_STOPPING = (*processes.FORWARDED_SIGNALS, signal.SIGCONT)
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "busybox")
_FATAL = range(signal.SIGHUP, signal.SIGTERM + 1)


class CommandFailed(Exception):
    """The command has failed, after its Python had ended with this error."""

    def __init__(self, error: RankError) -> None:
        self.error = error


class _AttachedPython:
    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self.channel, self.pidfd = pid, channel, pidfd_open(pid)
        self.gone = threading.Event()
        #: None unless it has run its exit hooks.
        self.ended: PythonEnded | None = None

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            pidfd_send_signal(self.pidfd, number)


class CommandRunner:
    def __init__(self, ctx: RankContext, link: AgentLink, state: RankState) -> None:
        self._ctx, self._side, self._state = ctx, link.side, state
        self._pythons: list[_AttachedPython] = []
        #: The one whose probe the agent's questions go to.
        self._observed: _AttachedPython | None = None
        self._stop_signal: int | None = None
        #: The command itself was told to stop, so it may have left children that still save.
        self._is_signalled = False
        self._started = threading.Event()
        #: By pid, of the Pythons that have outlived their parent.
        self._statuses: dict[int, int] = {}
        self._send = link.send

    def run(self, words: Sequence[str]) -> None:
        """Returns if the command succeeds. Otherwise it ends the rank as the command has ended."""
        key = os.urandom(8).hex()
        #: Stands for its stack while no Python is attached.
        self._place = (Frame(words[0], 0, "the command"),)
        self._listener = local_socket.listen(socket_name(key))
        processes.become_subreaper()
        self._command = subprocess.Popen(words, env={**os.environ, VARIABLE: key}, process_group=0)
        call_soon(self._side.loop, self._serve, words[0])
        self._started.wait(_AGENT_LIMIT)  # From now on the agent's signals come as messages.
        for number in processes.JOB_SIGNALS:  # A scheduler sends these to every process.
            signal.signal(number, self._note_signal)
        status = self._wait()
        last = self._pythons[-1] if self._pythons else None
        if -status in processes.FORWARDED_SIGNALS and last and last.pid != self._command.pid:
            fact = f"{printable(words[0])} has died of {signal_name(-status)}"
            self._ctx._probe.tell(fact, "so its Python's exit status stands for it")
            status = self._statuses.get(last.pid, status)
        if status and last and last.ended and last.ended.error:
            raise CommandFailed(last.ended.error)
        if last and last.ended and last.pid != self._command.pid and self._is_signalled:
            status = 128 - status if status < 0 else status  # Only the shell died of the signal.
        # A shell gives 128 + N for a child that signal N has killed.
        if last and not last.ended and last.pid != self._command.pid and status - 128 in _FATAL:
            status = 128 - status
        if status:
            _exit_with(status)

    def _note_signal(self, number: int, frame: object) -> None:
        self._is_signalled |= number not in processes.FORWARDED_SIGNALS

    def _wait(self) -> int:
        """For the command, and after a signal also for the children that it has left."""
        command = self._command
        with contextlib.suppress(ChildProcessError):  # The last one has ended.
            while (
                command.returncode is None
                or self._is_signalled
                or -command.returncode in processes.FORWARDED_SIGNALS
            ):
                pid, ended = os.wait()
                if pid == command.pid:
                    command.returncode = os.waitstatus_to_exitcode(ended)
                elif any(pid == python.pid for python in self._pythons):
                    self._statuses[pid] = os.waitstatus_to_exitcode(ended)
        for python in self._pythons:
            python.gone.wait()
        return command.returncode

    # On the side thread

    def _serve(self, name: str) -> None:
        side = self._side
        side.intercept = self._hear_agent
        side.loop.add_reader(self._listener, self._accept)
        side.loop.call_later(_UNATTACHED, self._tell_if_unattached, name)
        self._observe(None, self._ctx._probe.hello)
        side.loop.call_soon(self._started.set)

    def _tell_if_unattached(self, name: str) -> None:
        if not self._pythons:
            self._ctx._probe.tell(
                f"no Python that has rank-coordinator has begun init_process_group in "
                f"{printable(name)} after {_UNATTACHED:g} s",
                "so only the command's exit is watched until one does",
            )

    def _observe(self, python: _AttachedPython | None, hello: Hello) -> None:
        self._observed = python
        self._side.send(hello._replace(pid=python.pid if python else os.getpid()))

    def _accept(self) -> None:
        sock = self._listener.accept()[0]
        if not is_same_user(sock):
            sock.close()
            return
        channel = Channel(sock, lambda _: None, lambda: None)
        channel.on_message = partial(self._admit, sock, channel)

    def _admit(self, sock: socket.socket, channel: Channel, request: Attach) -> None:
        state, identity = self._state, self._state.identity
        if request != (str(identity.rank), str(identity.world_size)):  # Another launcher's rank.
            channel.close()
            return
        try:
            python = _AttachedPython(peer_of(sock)[0], channel)
        except ProcessLookupError:
            return
        if self._pythons and state.setup.settings.spec.record:
            # A second log would count from 0, and show the rank as absent.
            self._ctx._probe.tell_of_loss("a second Python has begun init_process_group in it")
            state = state.unrecorded()
        self._pythons.append(python)
        channel.on_message = partial(self._hear_python, python)
        channel.on_close = partial(self._let_go, python)
        channel.send(state)
        self._side.loop.add_reader(python.pidfd, self._python_gone, python)

    def _hear_python(self, python: _AttachedPython, message: Any) -> None:
        if isinstance(message, PythonEnded):
            python.ended = message
            if message.error and message.joins_threads:
                self._side.loop.call_later(_THREADS_LIMIT, self._fail_if_stuck, python, message)
        elif isinstance(message, Hello):
            self._observe(python, message)
        else:
            self._side.send(message)

    def _fail_if_stuck(self, python: _AttachedPython, ended: PythonEnded) -> None:
        """A thread holds it, so the command will never get to say whether the error matters."""
        if python.ended is ended and ended.error and not python.gone.is_set():
            self._send(Failed(self._ctx.rank, self._state.step, ended.error))

    def _let_go(self, python: _AttachedPython) -> None:
        if python is self._observed:  # Its log stays, to be compared with the other ranks'.
            self._observe(None, self._ctx._probe.hello._replace(log_fd=None))

    def _python_gone(self, python: _AttachedPython) -> None:
        self._side.loop.remove_reader(python.pidfd)
        python.channel.poll()
        python.channel.close()
        os.close(python.pidfd)
        self._let_go(python)
        is_last = all(each is python or each.gone.is_set() for each in self._pythons)
        if self._stop_signal and is_last and not self._is_signalled:
            self._signal_all(self._stop_signal)
            self._signal_all(signal.SIGCONT)
        python.gone.set()

    def _hear_agent(self, message: object) -> bool:
        if isinstance(message, Forward):
            self._pass_on(message.signal)
        elif isinstance(message, Inspect) and self._observed:
            self._observed.channel.send(message)
        elif isinstance(message, Inspect):
            ended = self._pythons[-1].ended if self._pythons else None
            error = ended.error if ended else None
            view = RankView(self._state.step, self._place, {}, background=True, unwinding=error)
            self._side.send(Viewed(message.id, view))
        return isinstance(message, Forward | Inspect)

    def _pass_on(self, number: int) -> None:
        """To the Python alone, while there is one. The rest get a signal to stop when it has ended.

        A shell's trap might send the signal again, and interrupt the save. But a shell must not go
        on to its next line as if the training were done, so it is halted until its turn.
        """
        living = [python for python in self._pythons if not python.gone.is_set()]
        if living and number not in _NOT_STOPPING:
            self._stop_signal = number
            for pid in {pid for python in living for pid in procfs.ancestors(python.pid)}:
                if _is_shell_in(pid, self._command.pid):
                    processes.kill(pid, signal.SIGSTOP)
        for python in living:
            python.send_signal(number)
        if not living:
            self._signal_all(number)

    def _signal_all(self, number: int) -> None:
        self._is_signalled |= number not in _NOT_STOPPING
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The sweep follows.
            os.killpg(self._command.pid, number)


def _is_shell_in(pid: int, group: int) -> bool:
    with contextlib.suppress(OSError):  # It has ended, or is not ours.
        name = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        return name in _SHELLS and os.getpgid(pid) == group
    return False


def _exit_with(status: int) -> NoReturn:
    """A negative status stands for a signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status if status > 0 else 128 - status)
