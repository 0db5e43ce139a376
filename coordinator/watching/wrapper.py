"""`coordinator watch`: sets the variables, and becomes the command.

So the command has the wrapper's pid, signals, streams and exit status, and nothing of ours stands
between it and its scheduler. A launcher may send its ranks' stderr where nobody looks, so a small
helper keeps the command's own for the observers.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..system import local_socket, processes
from ..system.syscalls import is_same_user, pidfd_open, resume_every
from .settings import COMMAND, REPORT, STALL, VARIABLE
from .stderr import say

#: As a shell's.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
#: These commands may start all of their ranks on other hosts.
_REMOTE = ("srun", "sbatch", "salloc", "mpirun", "mpiexec")
_NO_RANK = (
    "no process of the command began init_process_group under the watch on this host. If one "
    "should have, install rank-coordinator in the Python that runs it."
)


def become(command: Sequence[str], kill: bool, stall: str | None, report: str | None) -> int:
    """Returns an exit status only if the command can't be run."""
    if not shutil.which(command[0]):
        exists = "/" in command[0] and os.path.exists(command[0])
        say(f"{command[0]}: {'can not be executed' if exists else 'command not found'}")
        return _NOT_EXECUTABLE if exists else _NOT_FOUND
    variables = {VARIABLE: "kill" if kill else "1"}
    variables |= {name: value for name, value in ((STALL, stall), (REPORT, report)) if value}
    if os.environ.get(_AUTOLOAD, "1") != "1":
        say(f"{_AUTOLOAD} is not 1, so only ranks that call coordinator.watch() are watched")
    variables[COMMAND] = name = local_socket.name_for(os.urandom(16))
    with contextlib.suppress(OSError):  # Without the helper, reports go to a rank's stderr.
        _start_helper(name, expects_ranks=os.path.basename(command[0]) not in _REMOTE)
    # Python ignores the first two, and the command must not inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), _given_variables() | variables)
    except OSError as error:
        say(f"{command[0]}: {error.strerror}")
        return _NOT_EXECUTABLE


def _given_variables() -> dict[str, str]:
    """Those that this process was started with. Python adds a locale where there is none."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in entries) if name}


def _start_helper(name: str, expects_ranks: bool) -> None:
    """It is no child of the command, which may wait for all its children."""
    with local_socket.listen(name) as listener, open(pidfd_open(os.getpid()), "rb") as command:
        if child := os.fork():
            os.waitpid(child, 0)
            return
        with processes.exiting():
            os.setsid()
            signal.pthread_sigmask(signal.SIG_BLOCK, processes.JOB_SIGNALS)
            if not os.fork():
                _hand_out_stderr(listener, command.fileno(), expects_ranks)


def _hand_out_stderr(listener: socket.socket, command: int, expects_ranks: bool) -> NoReturn:
    processes.set_name("coord-watch")
    resume_every(1)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {2, listener.fileno(), command}:
        os.closerange(fd, fd + 1)
    events, has_ranks = select.poll(), False
    events.register(listener, select.POLLIN)
    events.register(command, select.POLLIN)
    while listener.fileno() in dict(events.poll()):
        with contextlib.suppress(OSError), listener.accept()[0] as sock:  # It may have left.
            if is_same_user(sock):
                has_ranks = True
                socket.send_fds(sock, [b"2"], [2, command])
    if expects_ranks and not has_ranks:
        say(_NO_RANK)
    os._exit(0)
