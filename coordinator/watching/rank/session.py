"""A watched rank: its probe, and its connection to the host's observer."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ...diagnosis.evidence import WHOLE_JOB, RankView
from ...diagnosis.questions import Depth
from ...probe import torch_private
from ...probe.engines.loaded import record_loaded_engines
from ...probe.probe import Probe
from ...probe.record.stores import address_of, without_prefixes
from ...probe.side_thread import SideThread
from ...probe.view.viewer import Viewer
from ...system import log
from ...wire.exceptions import describe
from ..messages import Admitted, Arrival, Goodbye, MovedOn, Remark, StoreAddress, TurnedAway
from ..stderr import say
from .observer_link import reach_observer
from .working_thread import working_thread

#: An observer that is about to go turns a rank away, and the rank then starts the next.
_ATTEMPTS = 8
#: For a last message to leave, which normally takes a fraction of a millisecond.
_LAST_WORDS = 0.25


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A thread or process that is started in the block takes none of the job's signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _standard_streams_taken() -> Iterator[None]:
    """If the job has closed one, a descriptor of ours would get its number, and then its output."""
    with contextlib.ExitStack() as taken:
        fd = 0
        while fd <= 2:
            taken.callback(os.close, fd := os.open(os.devnull, os.O_RDWR))
        yield


def _uncaught() -> BaseException | None:
    """The exception that is ending this process, if one is."""
    ending = sys.exception()
    if isinstance(ending, SystemExit):  # As `mp.spawn` exits once it has caught one.
        return ending.__context__ if ending.code else None
    error = ending or getattr(sys, "last_value", None)
    trace = error.__traceback__ if error else None
    # pytest and the interactive prompt leave errors there that ended nothing.
    is_outermost = trace and not trace.tb_frame.f_back and not hasattr(sys, "ps1")
    return error if ending or is_outermost else None


def store_address(store: object) -> StoreAddress:
    store = without_prefixes(store)
    if isinstance(store, dist.TCPStore):
        return StoreAddress(store.host, store.port)
    if isinstance(store, dist.FileStore):
        return StoreAddress(path=os.path.abspath(str(address_of(store))))
    return StoreAddress()


class WatchedRank:
    """Is made on the thread that calls `init_process_group`. Raises if it can't be watched."""

    def __init__(
        self, arrival: Arrival, hook_again: Callable[[contextlib.ExitStack], None]
    ) -> None:
        self._arrival, self._pid = arrival, os.getpid()
        self._side: SideThread | None = None
        self._admitted: Admitted | None = None
        self._attempts, self._connecting = 0, threading.Lock()
        self._remarks: list[Remark] = []
        #: torch has made the default group's client of the store, and the user has not.
        self.has_own_client = False
        self._has_said_goodbye = False
        with _standard_streams_taken(), contextlib.ExitStack() as undo:
            self._probe = probe = Probe(arrival.rank, arrival.size, self._remark, undo)
            self._viewer, self._first_thread = Viewer(probe.log), probe.log.main_thread
            probe.record(self._is_shared, self._is_own_client)
            hook_again(undo)
            record_loaded_engines(probe, undo)
            with self._connecting:
                self._connect()
            self._prepare_goodbye(undo)
            self._undo = undo.pop_all()

    def has_made_the_world(self) -> None:
        self._probe.log.sites.threads.clear()  # Whichever thread communicates next does the work.

    def move_on(self) -> None:
        # The side thread may be on its way to another observer, unless this process is a fork.
        is_ours = os.getpid() == self._pid
        with self._connecting if is_ours else contextlib.nullcontext():
            side, self._side = self._side, None
        if side and is_ours:
            side.send(MovedOn(), _LAST_WORDS)
            side.stop()
        self._undo.close()

    def _is_shared(self, store: object) -> bool:
        return store_address(store) == self._arrival.store != StoreAddress()

    def _is_own_client(self, store: object) -> bool:
        world = torch_private.default_group()
        theirs = None if world is None else without_prefixes(torch_private.store_of(world))
        return self.has_own_client and store is theirs

    def _connect(self) -> None:
        self._attempts += 1
        with _signals_blocked():
            sock = reach_observer(self._arrival, self._probe.log.fd)
            self._side = side = SideThread(sock, lambda: self._lost(side))
            self._probe.serve(side, None, self._view, self._hear)
        for remark in self._remarks:
            side.send(remark)

    def _remark(self, message: str, topic: str) -> None:
        self._remarks.append(remark := Remark(message, topic))
        if self._side:
            self._side.send(remark)

    def _hear(self, message: Admitted | TurnedAway) -> None:
        self._admitted = message if isinstance(message, Admitted) else None

    def _view(self, depth: Depth) -> RankView:
        with log.ignoring("find the thread that does the rank's work", Exception):
            self._probe.follow(working_thread(self._first_thread, self._probe.log))
        return self._viewer.view(WHOLE_JOB, depth)

    def _lost(self, side: SideThread) -> None:
        side.stop()
        why = "its observer has ended"
        with self._connecting:
            if side is not self._side:
                return
            if self._admitted is None and self._attempts < _ATTEMPTS:
                try:
                    self._connect()
                    return
                except Exception as error:
                    why = f"no observer could be started ({error})"
        if self._admitted is None or self._admitted.speaks:
            say(f"the job goes on unwatched on {os.uname().nodename}, because {why}")
        self._admitted = Admitted(speaks=False)

    def _prepare_goodbye(self, undo: contextlib.ExitStack) -> None:
        atexit.register(self._say_goodbye)
        undo.callback(atexit.unregister, self._say_goodbye)
        if helpers := sys.modules.get("multiprocessing.util"):  # Its children may skip `atexit`.
            undo.callback(helpers.Finalize(None, self._say_goodbye, exitpriority=100).cancel)

    def tell_of_an_error(self) -> None:
        """For the first moment of the exit, since a launcher may not let the rank get further."""
        if _uncaught() is not None:
            self._say_goodbye()

    def _say_goodbye(self) -> None:
        if self._side and os.getpid() == self._pid and not self._has_said_goodbye:
            self._has_said_goodbye = True
            with log.ignoring("tell the observer of the exit", Exception):
                error = _uncaught()
                self._side.send(Goodbye(None if error is None else describe(error)), _LAST_WORDS)
