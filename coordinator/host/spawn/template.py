"""The template process: imports torch once, then forks ranks and stores, or becomes one.

It talks to the agent in pickled datagrams on descriptor 3. A spawned rank is a template that turns
into the rank itself, so both kinds come about through the same code.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ...system import processes

if TYPE_CHECKING:
    from ...rank.exiting import TemplateState

CONTROL_FD = 3
DATAGRAM = 1 << 18
#: The kernel passes at most 253 descriptors in one message.
BATCH = 48


class TemplateSpec(NamedTuple):
    cwd: str | None
    path: tuple[str, ...]
    preload: tuple[str, ...]


class TemplateReady(NamedTuple):
    #: Why forking is unsafe, if it is.
    hazard: str | None
    #: The variables that the imports looked at.
    read: frozenset[str]


class SpawnOrder(NamedTuple):
    #: A rank's number, or None for the store. The descriptors are four for each rank (stdout,
    #: stderr, steps, side) and one for the store (its listening socket).
    roles: tuple[int | None, ...]
    fork: bool


class HandedOver(NamedTuple):
    """Follows the pids of a forked batch, once the agent is their parent."""


class _FromTemplate(NamedTuple):
    """What each process takes over from the template."""

    agent: int
    #: The handlers of the signals that the template itself ignores.
    handlers: dict[int, Any]
    inherited: "TemplateState"


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    """Collects the variables that are looked up by name. A copy of them all does not count."""
    read: set[str] = set()
    copying: deque[str] = deque()
    plain: Any = type(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            copying.clear()
            copying.extend(plain.__iter__(self))
            return iter(list(copying))

        def __getitem__(self, name: str) -> Any:
            if copying and copying[0] is name:
                copying.popleft()
            else:
                read.add(name)
            return plain.__getitem__(self, name)

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _load(spec: TemplateSpec) -> tuple[TemplateReady, "TemplateState"]:
    if spec.cwd:
        os.chdir(spec.cwd)
    try:
        os.getcwd()
    except FileNotFoundError:  # MKL ends a process that imports torch in a deleted directory.
        os.chdir("/")
    sys.path[:] = spec.path
    sys.argv[:] = [""]
    gc.disable()  # Imports make much and free little.
    with _noting_reads() as read:
        from ...rank import exiting
        from ...rank.hosting import forking, own_process, seeds  # noqa: F401

        inherited = exiting.TemplateState(spec.preload)
        with seeds.noting_seeds():
            for module in spec.preload:
                importlib.import_module(module)
    inherited.freeze()
    gc.enable()
    return TemplateReady(forking.fork_hazard(), frozenset(read)), inherited


def _become(
    role: int | None, fds: Sequence[int], others: Sequence[int], origin: _FromTemplate
) -> NoReturn:
    from ...rank.hosting import forking, own_process

    with processes.exiting():
        for fd in others:
            os.close(fd)
        os.setpgid(0, 0)
        processes.die_with(origin.agent)
        if role is None:
            processes.set_name("coord-store")
            forking.serve_store(fds[0])
        processes.set_name(f"coord-rank{role}")
        for number, handler in origin.handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for target, fd in enumerate(fds[:2], 1):
            os.dup2(fd, target)
            os.close(fd)
        own_process.serve_rank(fds[2], fds[3], origin.inherited)


def _make(control: socket.socket, order: SpawnOrder, fds: list[int], origin: _FromTemplate) -> None:
    """Fork each role, or become the only one. Returns only in the process that forked."""
    from ...rank.hosting import forking

    importlib.invalidate_caches()  # Files may have appeared since the template listed a folder.
    if order.fork:
        forking.forget_resource_tracker()
    pids, rest = [], fds
    for role in order.roles:
        count = 1 if role is None else 4
        own, rest = rest[:count], rest[count:]
        if not order.fork or not (pid := _fork()):
            others = [control.detach(), *(fd for fd in fds if fd not in own)]
            _become(role, own, others, origin)
        pids.append(pid)
    control.send(pickle.dumps(pids))


def _fork() -> int:
    # Python 3.12 warns of native threads; fork_hazard has judged.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def _serve(control: socket.socket, agent: int) -> None:
    ready, inherited = _load(pickle.loads(control.recv(DATAGRAM)))
    handlers = {int(each): signal.signal(each, signal.SIG_IGN) for each in processes.JOB_SIGNALS}
    origin = _FromTemplate(agent, handlers, inherited)
    control.send(pickle.dumps(ready))
    while True:
        data, fds, flags, _ = socket.recv_fds(control, DATAGRAM, 4 * BATCH)
        if not data:
            return
        if flags & socket.MSG_CTRUNC:
            raise OSError(24, "Too many open files")
        for fd in fds:
            os.set_inheritable(fd, False)
        order = pickle.loads(data)
        # An intermediate process forks the batch and exits, which hands the ranks to the agent.
        if not order.fork or not (between := _fork()):
            _make(control, order, fds, origin)
            os._exit(0)
        for fd in fds:
            os.close(fd)
        if os.waitpid(between, 0)[1]:
            raise ChildProcessError("the process that forks the ranks died")
        control.send(pickle.dumps(HandedOver()))


def main(agent: str) -> None:
    processes.set_name("coord-template")
    processes.die_with(int(agent))
    os.set_inheritable(CONTROL_FD, False)
    control = socket.socket(fileno=CONTROL_FD)
    try:
        _serve(control, int(agent))
    except BaseException as error:
        from ...wire.exceptions import capture

        report = capture(error)
        if len(report.pickled or b"") > DATAGRAM // 4:
            report = report._replace(pickled=None)
        with contextlib.suppress(OSError):  # The agent has gone.
            control.send(pickle.dumps(report))
        os._exit(1)
    os._exit(0)
