"""A rank's view of itself, taken from its side thread while the main thread runs on."""

import asyncio
import sys
import threading
from collections.abc import Callable, Collection

from ...diagnosis import stacks
from ...diagnosis.evidence import RankError, RankView
from ...diagnosis.operations import Stack
from ...diagnosis.questions import Depth
from ...oplog.writer import LogWriter
from ...system.network import tcp_bytes
from ...system.overrides import no_collection
from ...wire.exceptions import capture
from .. import torch_private
from . import frames, in_flight
from .tasks import suspended
from .threads import ThreadSurvey

_EXITING = ("join_threads", "run_exit_hooks", "finalize")


def _in_flight(thread: int, stack: Stack, depth: Depth) -> tuple[RankError | None, bool]:
    """Its exception, and whether that is being handled. Only one that ends the group is pickled."""
    if (error := in_flight.exception_of(thread)) is None:
        return None, False
    handled = in_flight.is_handled(error) and not stacks.is_leaving(stack)
    describe = capture if depth == Depth.FULL and not handled else in_flight.glimpse
    return describe(error), handled


class Viewer:
    def __init__(
        self,
        log: LogWriter,
        busy: Callable[[], bool] = lambda: False,
        inherited: Collection[threading.Thread] = (),
        loop: Callable[[], asyncio.AbstractEventLoop | None] = lambda: None,
    ) -> None:
        """The last three are for what the rank's threads don't show.

        `busy` says whether work is queued elsewhere, the `inherited` threads belong to whoever
        hosts the rank, and `loop` gives the event loop of its main thread.
        """
        self._log, self._busy, self._loop = log, busy, loop
        self._threads = ThreadSurvey(log, inherited)

    def view(self, work: int | None, depth: Depth) -> RankView:
        """Describes a rank whose main thread is in `work`.

        It never raises: it reads what the main thread is changing, and must not fail the rank.
        """
        try:
            return self._view(work, depth)
        except Exception:
            return RankView(work, (), {}, background=True)

    def _view(self, work: int | None, depth: Depth) -> RankView:
        deep = depth >= Depth.LIVE
        # Before the threads are listed: work that ends in between may have started one.
        busy, tasks = self._busy(), suspended(self._loop(), sources=deep)
        with no_collection():
            others = sys._current_frames()
        del others[threading.get_ident()]
        main, waits = self._log.main_thread, self._log.is_waiting
        top = others.pop(main, None)
        stack = frames.stack_of(top, sources=deep)
        found = self._threads.take(top, others, is_idle=work is None, deep=deep)
        threads: dict[str, Stack] = {}
        for ident, (name, theirs) in found.shown.items():
            threads[f"{name}-{ident}" if name in threads else name] = theirs
        # No task runs while the work blocks the loop's thread.
        busy = busy or (tasks.alive and not (work is not None and waits))
        error, handled = (
            _in_flight(main, stack, depth) if deep or work is not None else (None, False)
        )
        return RankView(
            work,
            stack + tasks.main,
            threads | dict(tasks.others),
            background=busy or found.may_act,
            unwinding=error,
            is_handled=handled,
            traffic=tcp_bytes() if waits else 0,
            weak_doubt=found.may_act
            and not busy
            and self._log.sites.threads.isdisjoint(found.shown),
            on_gpu=next(iter(torch_private.unfinished_on_gpu()), None) if deep else None,
            exiting=any(stacks.is_ours(f) and f.function in _EXITING for f in stack),
            is_parked=found.is_parked and not busy,
        )
