"""The keeper: the agent's parent, which sweeps up when the agent or its owner dies."""

import contextlib
import os
import pickle
import resource
import select
import signal
import time
from collections.abc import Callable

from ..system import log, processes
from ..system.syscalls import pidfd_open
from ..system.threads import daemon_thread
from .spawn.template_process import start_template

_WATCHED = {signal.SIGCHLD, *processes.JOB_SIGNALS}
SWEEP_LIMIT = processes.CLEANUP_LIMIT + 1


def keep(owner: int, main: Callable[[], None], owner_socket: int | None = None) -> set[int]:
    """Run `main` in a child until it or `owner`, our parent, ends. Returns what would not die.

    SIGTERM counts only from the owner. A service manager signals every process at once, and the
    owner still needs its ranks to finish what is in flight. An owner that execs keeps its
    pid, so only the closing of its end of `owner_socket` shows that it has gone.
    """
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_DFL)  # Whatever the owner ignored, we inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, _WATCHED)
    processes.become_subreaper()
    try:
        owner_fd = pidfd_open(owner)
    except ProcessLookupError:
        return set()
    if os.getppid() != owner:
        return set()
    child = os.fork()
    if not child:
        os.close(owner_fd)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with processes.exiting():
            main()
    with contextlib.suppress(RuntimeError):  # Out of threads: the agent watches the owner too.
        daemon_thread("owner-watch", _watch, owner_fd, owner_socket).start()
    while child not in dict(processes.reap()):
        info = signal.sigwaitinfo(_WATCHED)
        if info.si_signo == signal.SIGTERM and info.si_pid in (owner, os.getpid()):
            break
    return _sweep()


def _watch(owner_fd: int, owner_socket: int | None) -> None:
    poller = select.poll()
    poller.register(owner_fd, select.POLLIN)
    if owner_socket is not None:
        poller.register(owner_socket, select.POLLHUP)
    poller.poll()
    os.kill(os.getpid(), signal.SIGTERM)


def _sweep() -> set[int]:
    """Kill one generation at a time: each death hands us the next."""
    began = time.monotonic()
    while (left := processes.children()) and (elapsed := time.monotonic() - began) < SWEEP_LIMIT:
        processes.kill_all(left, elapsed)
        if not processes.reap():
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
    return left


def main(owner: str, listener: str, owner_socket: str, launch_file: str = "") -> None:
    """The socket brings the secret and takes back survivors. It closes when we are both gone.

    The file has the spec and the variables of a template, whose imports begin at once.
    """
    processes.set_name("coord-keeper")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with log.ignoring("raise the limit on open files", ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for fd in (listener, owner_socket):
        os.set_inheritable(int(fd), False)
    secret, keeper = os.read(int(owner_socket), 32), os.getpid()
    expected = b""
    if launch_file:
        with open(int(launch_file), "rb") as file:
            expected = file.read()

    def run_agent() -> None:
        early = None
        with log.ignoring("start a template early", OSError, ValueError):  # A launch reports it.
            early = start_template(*pickle.loads(expected)) if expected else None
        from .agent import serve

        serve(int(listener), secret, keeper, int(owner), early)

    # With the agent as the only listener, a dial is refused as soon as it has died.
    os.register_at_fork(after_in_parent=lambda: os.close(int(listener)))
    survivors = keep(int(owner), run_agent, int(owner_socket))
    with contextlib.suppress(OSError):  # The owner has gone.
        os.write(int(owner_socket), " ".join(map(str, survivors)).encode())
    os._exit(0)
