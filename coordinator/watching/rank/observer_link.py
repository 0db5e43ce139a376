"""Finds the observer of this job on this host, and starts it if this is the first rank here."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys

from ...probe.record.stores import THIS_HOST
from ...system import boot, local_socket
from ...system.processes import wait_for_exit
from ...system.syscalls import pidfd_open
from ...wire import frames
from ..messages import Arrival, StoreAddress

#: For a message that fits the socket's buffer, and for a new interpreter to get as far as a fork.
_SEND_LIMIT, _FORK_LIMIT = 1.0, 5.0
_ATTEMPTS = 50


def _name(store: StoreAddress) -> str:
    """Ranks that meet at one store are one job. Without an address, those of one parent are."""
    if store == StoreAddress():
        return local_socket.name_for(os.getppid())
    return local_socket.name_for("" if store.host in THIS_HOST else store.host, *store[1:])


def reach_observer(arrival: Arrival, log_fd: int) -> socket.socket:
    """Returns a connection on which the rank has introduced itself. Raises `OSError`.

    It does not wait for an answer. All that the observer needs is on its way, even if the rank
    dies at once.
    """
    name = _name(arrival.store)
    for _ in range(_ATTEMPTS):
        try:
            sock = local_socket.connect(name, _SEND_LIMIT)
        except ConnectionRefusedError:
            _start_observer(name)
            continue
        with contextlib.suppress(ConnectionError):  # That observer was just leaving.
            _introduce(sock, arrival, log_fd)
            return sock
    raise ConnectionError("observers end as soon as they have started")


def _introduce(sock: socket.socket, arrival: Arrival, log_fd: int) -> None:
    try:
        with open(pidfd_open(os.getpid()), "rb") as process:
            descriptors = [log_fd, process.fileno(), 2]
            socket.send_fds(sock, [b"r"], descriptors, socket.MSG_NOSIGNAL)
        frames.send(sock, arrival)
    except OSError:
        sock.close()
        raise


def _start_observer(name: str) -> None:
    """Whoever gets the name starts it. The process forks at once, so it is no child of the rank."""
    try:
        listener = local_socket.listen(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        os.sched_yield()  # The rank that has it may be about to listen.
        return
    with listener:
        starter = subprocess.Popen(
            boot.command("coordinator.watching.host.start", listener.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with starter:
        if not wait_for_exit(starter.pid, _FORK_LIMIT):
            os.killpg(starter.pid, signal.SIGKILL)
            raise TimeoutError(f"no observer has started within {_FORK_LIMIT:g} s")
    if starter.returncode > 0:
        raise ChildProcessError(f"{sys.executable} could not run an observer")
