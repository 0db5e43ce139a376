"""A rank's view of itself, taken from its side thread while the main thread runs on."""

import asyncio
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from types import FrameType

from ...diagnosis import stacks
from ...diagnosis.evidence import LAUNCHES, Communicator, RankError, RankView, Route, Wait
from ...protocol.messages import Depth
from ...system import log
from ...system.network import tcp_bytes
from ...system.overrides import no_collection
from ...wire.exceptions import capture
from ..peers.thread_progress import ThreadClock
from . import frames, torch_private
from .cuda_graphs import GraphCounter
from .recorder import Record, Recorder, RecorderState, Teams
from .tasks import suspended

#: The main thread may destroy a group under us, and torch may change what it records.
_UNREADABLE = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _unwinding(ident: int) -> RankError | None:
    with no_collection():
        current: object = sys._current_exceptions().get(ident)
    error = current[1] if isinstance(current, tuple) else current
    return capture(error) if isinstance(error, BaseException) else None


class Observer:
    def __init__(
        self,
        main_thread_ident: int,
        teams: Teams,
        busy: Callable[[], bool],
        inherited: Collection[threading.Thread],
        rank: int = 0,
        world_size: int = 1,
        loop: Callable[[], asyncio.AbstractEventLoop | None] = lambda: None,
    ) -> None:
        self._main, self._busy, self._loop = main_thread_ident, busy, loop
        self._place = rank, world_size
        self._inherited = inherited
        self._recorder = Recorder(teams, lambda: torch_private.default_place() == self._place)
        self.groups = self._recorder.groups
        self.graphs = GraphCounter(self._on_nccl)
        #: The sends and receives begun, for whoever counts them to fill.
        self.transfers: Mapping[Route, int] = {}
        self._clock = ThreadClock()
        self._state: RecorderState | None = None
        self._issued: tuple[object, dict[str, int]] = None, {}

    def issued(self) -> dict[str, int]:
        """Collectives issued so far, by communicator. Leaves out any that can't be counted."""
        try:
            state = self._recorder.state()
            if state.sources != self._issued[0]:
                self._issued = state.sources, _counts(self._recorder.read(state, keep=False))
        except _UNREADABLE:
            self._issued = None, {}
        return {**self._issued[1], **_counts(self._recorder.reducers())}

    def _on_nccl(self) -> dict[str, int]:
        sources = self._recorder.sources().items()
        return {key: each.backend.operations for key, each in sources if key.startswith("nccl")}

    def unfinished_with(self) -> set[int]:
        """The members of the groups in which a collective is unfinished."""
        with log.ignoring("read torch's recorder", *_UNREADABLE):
            record = self._recorder.read(self._recorder.state(), keep=False)
            keys = {entry.group for entry in record.collectives if not entry.done}
            used = (each for key, each in record.communicators.items() if key in keys)
            return {member for communicator in used for member in communicator.members}
        return set()

    def view(self, step: int | None, depth: Depth) -> RankView:
        """Never raises: it reads what the main thread is changing, and must not fail the rank."""
        try:
            return self._view(step, depth)
        except Exception:
            return RankView(step, (), {}, True, {}, (), recorded=False)

    def _view(self, step: int | None, depth: Depth) -> RankView:
        deep = depth >= Depth.LIVE
        # Before the threads are listed: work that ends in between may have started one.
        busy, tasks = self._busy(), suspended(self._loop(), sources=deep)
        with no_collection():
            others = sys._current_frames()
        del others[threading.get_ident()]
        frame = others.pop(self._main, None)
        stack = frames.stack_of(frame, sources=deep)
        threads = frames.other_threads(others, self._inherited, sources=deep)
        # No task runs while a step blocks the loop's thread.
        blocked = step is not None and stacks.blocked_in(stack)
        background = busy or bool(threads) or (tasks.alive and not blocked)
        threads.update(tasks.others)
        view = RankView(step, stack + tasks.step, threads, background, {}, (), recorded=False)
        with log.ignoring("read torch's recorder", *_UNREADABLE):
            view = self._with_collectives(view, frame, deep)
        if deep or (view.recorded and step is not None):
            view = view._replace(unwinding=_unwinding(self._main))
        return view

    def _record(self, state: RecorderState, wanted: bool, deep: bool) -> Record | None:
        """A dump costs milliseconds, which only a rank that stands still can spare."""
        at_rest, self._state = state == self._state, state
        if record := self._recorder.cached(state):
            return record
        return self._recorder.read(state, keep=at_rest) if deep or (at_rest and wanted) else None

    def _with_collectives(self, view: RankView, frame: FrameType | None, deep: bool) -> RankView:
        state, custom = self._recorder.state(), self._recorder.reducers()
        activity = sum(source.backend.operations for source in state.sources.values())
        activity += sum(map(sum, state.marks.values())) + sum(_counts(custom).values())
        op, launches = stacks.blocked_in(view.stack), self._launches(state)
        if any(key.startswith("nccl") for key in state.sources):
            activity += sum(self.graphs.corrections.copy().values())
            spins = bool(frame and (frames.synchronises(frame) or self._clock.wants_a_core()))
            view = view._replace(may_wait_for_gpu=spins, transfers=dict(self.transfers))
        wanted = view.step is None or bool(op or launches) or state.unfinished
        record = self._record(state, wanted, deep)
        wait = self._wait(frame, view, record) if frame else None
        if wait and wait.op not in stacks.MAKING_A_GROUP:
            view = view._replace(traffic=tcp_bytes())
        view = view._replace(activity=activity, wait=wait)
        if record is None:
            return view
        # The last one is what a blocking call waits for, and ours may fall back on torch's.
        in_torch = bool(view.stack) and stacks.is_c10d(view.stack[-1])
        first, last = (custom, record) if in_torch else (record, custom)
        return view._replace(
            communicators={**record.communicators, **custom.communicators, **launches},
            collectives=first.collectives + last.collectives,
            recorded=True,
        )

    def _launches(self, state: RecorderState) -> dict[str, Communicator]:
        """A twin of each communicator whose collectives are in a CUDA graph."""
        corrections = {} if self.graphs.capturing else self.graphs.corrections.copy()
        return {
            key + LAUNCHES: Communicator(label, members, backend.operations + corrections[key])
            for key, (label, members, backend) in state.sources.items()
            if key in corrections
        }

    def _wait(self, frame: FrameType, view: RankView, record: Record | None) -> Wait | None:
        stack = view.stack
        if stacks.blocked_in(stack) not in (None, stacks.WORK):
            return frames.known_wait(frame, stack, *self._place)
        if record is None:
            return None
        unfinished = {entry.group for entry in record.collectives if not entry.done}
        if any(group.startswith("nccl") for group in unfinished) and view.may_wait_for_gpu:
            return Wait(stacks.WORK)
        wait = frames.possible_wait(frame, stack)
        transfers = any(communicator.p2p for communicator in record.communicators.values())
        return wait if unfinished or (transfers and wait and wait.op == stacks.WORK) else None


def _counts(record: Record) -> dict[str, int]:
    return {
        key: communicator.issued
        for key, communicator in record.communicators.items()
        if communicator.issued is not None and key not in record.vague
    }
