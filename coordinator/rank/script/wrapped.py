"""A Python that the command of `--no-python` has started, and that becomes its rank.

That happens when it begins `init_process_group`, since a wrapper's helpers import torch too.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
from typing import Any, NamedTuple

from ...diagnosis.evidence import RankError
from ...model.version import VERSION
from ...probe import patches
from ...probe.patches import Function
from ...probe.probe import Probe
from ...probe.side_thread import SideThread
from ...probe.view.frames import enable_stack_dump
from ...probe.view.viewer import Viewer
from ...system import local_socket, log
from ...wire import frames
from ...wire.exceptions import capture, describe, exit_status
from ..context import RankContext
from ..link import die
from .exec_calls import RankState

#: Holds the key of the socket at which the rank's own process waits. See `wrapper.py`.
VARIABLE = "COORDINATOR_WRAPPED"
_LIMIT = 30.0
#: Open for as long as the process lives.
_undo = contextlib.ExitStack()


class Attach(NamedTuple):
    """Asks to be the rank. It has these variables, which a launcher in between would change."""

    rank: str | None
    world_size: str | None


class PythonEnded(NamedTuple):
    error: RankError | None
    #: It has yet to wait for threads, and will say this again if they end.
    joins_threads: bool


def socket_name(key: str) -> str:
    return local_socket.name_for("wrapper", VERSION, key)


def attach_at_init() -> None:
    """torch's import calls this in every Python that has inherited `VARIABLE`."""

    def attaching(check: Function) -> Function:
        def check_timeout(*args: Any, **kwargs: Any) -> Any:
            if key := os.environ.pop(VARIABLE, None):  # Its own children are no ranks.
                with log.ignoring("attach to the rank", OSError, EOFError):
                    _attach(key)
            return check(*args, **kwargs)

        return check_timeout

    patches.wrap("torch.distributed.distributed_c10d._check_valid_timeout", attaching, _undo)


def _attach(key: str) -> None:
    from .. import torch_hooks

    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(local_socket.connect(socket_name(key), _LIMIT))
        frames.send(sock, Attach(os.environ.get("RANK"), os.environ.get("WORLD_SIZE")))
        reader = frames.Reader()
        while not (answers := reader.read(sock.recv_into)):
            pass
        on_error.pop_all()
    state: RankState = answers[0]
    identity, side = state.identity, SideThread(sock, die)
    ctx = RankContext(side.send)
    ctx.rank, ctx.local_rank = identity.rank, identity.local_rank
    ctx.world_size = identity.world_size
    ctx._probe = probe = Probe(ctx.rank, ctx.world_size, ctx._notice, _undo)
    torch_hooks.install(ctx, identity, state.setup, _undo, is_hosted=False)
    viewer = Viewer(probe.log)
    probe.serve(side, enable_stack_dump(_undo), lambda depth: viewer.view(state.step, depth))
    _report_the_end(side)


def _report_the_end(side: SideThread) -> None:
    pid, exits = os.getpid(), list[RankError]()

    def noting(exit: Function) -> Function:
        def note_and_exit(code: object = None, /) -> None:
            try:
                exit(code)
            except SystemExit as error:  # Its context shows a rank that has only lost a peer.
                if threading.current_thread() is threading.main_thread():
                    exits[:] = [describe(error)] if exit_status(error) else []
                raise

        return note_and_exit

    def tell(joins_threads: bool) -> None:
        if os.getpid() == pid:
            uncaught = getattr(sys, "last_value", None)
            error = capture(uncaught) if uncaught else next(iter(exits), None)
            if error:  # As in any rank that has failed, its threads get the whole grace.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            side.send(PythonEnded(error, joins_threads), wait=_LIMIT)
            with side.paused():  # Until all of it has left.
                pass

    patches.replace(sys, "exit", noting, _undo)
    vars(threading)["_register_atexit"](tell, True)  # These run before threads are joined.
    atexit.register(tell, False)
