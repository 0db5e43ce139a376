"""The steps that ranks owe an answer to.

Each rank runs its steps in order, so a step starts on a rank when that rank ends the one before. A
step's clock runs only once every rank has started it: until then, a rank that waits in it may be
waiting for a peer that is still busy with an earlier step. The oldest step is always running, so
some deadline always is.
"""

from collections import deque
from collections.abc import Sequence

from ..diagnosis.evidence import CommSummary, Failed, RankError, Recovery
from .messages import Action, Done, Payload, Step


class PendingStep:
    """One step and its answers so far."""

    def __init__(self, step: Step, ranks: Sequence[int], limit: float, now: float) -> None:
        self.id, self.action, self.name = step.id, step.action, step.name
        self.ranks, self.is_for_all = ranks, step.ranks is None
        self.limit = limit
        self.waiting = set(ranks)
        self.unstarted = len(ranks)
        self.began = self.progressed = now
        self.values: dict[int, Payload] = {}
        #: Errors that the call may yet recover from.
        self.errors: dict[int, RankError] = {}
        #: Those of their ranks that could not begin the call.
        self.skipped: tuple[int, ...] = ()
        #: And those whose error is recoverable only if every rank raises it, with when it came.
        self.tentative: dict[int, float] = {}
        self.comms: dict[int, CommSummary] = {}
        self.exhausted: tuple[int, ...] = ()

    @property
    def is_call(self) -> bool:
        return Action.CALL <= self.action <= Action.SCRIPT


class StepTracker:
    def __init__(self, world_size: int) -> None:
        #: Oldest first.
        self.pending: dict[int, PendingStep] = {}
        #: The steps whose clock runs.
        self.running: dict[int, PendingStep] = {}
        #: Ranks that wait for `Resume`, and the step that decides it.
        self.paused: dict[int, PendingStep] = {}
        self._queues: list[deque[PendingStep]] = [deque() for _ in range(world_size)]

    def add(self, step: PendingStep, now: float) -> None:
        self.pending[step.id] = step
        for rank in step.ranks:
            self._queues[rank].append(step)
            if len(self._queues[rank]) == 1:
                self._start_next(rank, now)

    def current(self, rank: int) -> PendingStep | None:
        queue = self._queues[rank]
        return queue[0] if queue and rank not in self.paused else None

    def oldest(self) -> PendingStep | None:
        return next(iter(self.pending.values()), None)

    def ends_by_exiting(self, rank: int) -> bool:
        """Whether status 0 answers the rank's current step, as after `os._exit(0)` in a script."""
        step = self.current(rank)
        return step is not None and step.action == Action.SCRIPT

    def progressed(self, rank: int, now: float) -> None:
        if step := self.current(rank):
            step.progressed = now

    def done(self, done: Done, now: float) -> PendingStep:
        step = self._answer(done, now)
        step.values[done.rank] = done.value
        if done.exhausted:
            step.exhausted += (done.rank,)
        self._start_next(done.rank, now)
        return step

    def failed(self, failed: Failed, now: float) -> PendingStep:
        """For an error that may be recoverable. The rank is paused until that is decided."""
        step = self.paused[failed.rank] = self._answer(failed, now)
        step.errors[failed.rank] = failed.error
        if failed.recovery == Recovery.SKIPPED:
            step.skipped += (failed.rank,)
        elif failed.recovery == Recovery.UNANIMOUS:
            step.tentative[failed.rank] = now
        return step

    def _answer(self, answer: Done | Failed, now: float) -> PendingStep:
        step = self._queues[answer.rank].popleft()
        step.waiting.remove(answer.rank)
        step.progressed = now
        if answer.comm:
            step.comms[answer.rank] = answer.comm
        return step

    def retire(self, step: PendingStep, now: float) -> None:
        del self.pending[step.id], self.running[step.id]
        for rank in step.errors:
            del self.paused[rank]
            self._start_next(rank, now)

    def _start_next(self, rank: int, now: float) -> None:
        if step := self.current(rank):
            step.unstarted -= 1
            if not step.unstarted:
                step.began = step.progressed = now
                self.running[step.id] = step
