"""The steps that ranks owe an answer to.

Each rank runs its steps in order, so a step starts on a rank when that rank ends the one before. A
step's clock runs only once every rank has started it: until then, a rank that waits in it may be
waiting for a peer that is still busy with an earlier step. The oldest step is always running, so
some deadline always is. A rank may defer its answer to a call: it then starts its next step, and
the call's clock runs on.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from ..diagnosis.digests import SeriesKey
from ..diagnosis.evidence import CommSummary, Failed, RankError, Recovery
from .messages import Action, Deferred, Done, Payload, Step


class PendingStep:
    """One step and its answers so far."""

    def __init__(self, step: Step, ranks: Sequence[int], limit: float, now: float) -> None:
        self.id, self.action, self.name = step.id, step.action, step.name
        self.ranks, self.is_for_all = ranks, step.ranks is None
        self.limit = limit
        self.waiting = set(ranks)
        #: Those that went on before they answered. An error of theirs pauses nothing.
        self.deferred: set[int] = set()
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
        #: The series that its ranks have used, each with the highest count that one has reported.
        self.counts: dict[SeriesKey, int] = {}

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
        #: By rank and id, oldest first: the calls that it has deferred and not answered.
        self._deferred: dict[int, dict[int, PendingStep]] = defaultdict(dict)
        #: The steps that have been added.
        self.count = 0
        #: The time without a step so far, and when the last one ended.
        self._idle, self.idle_since = 0.0, 0.0

    def idle_seconds(self, now: float) -> float:
        return self._idle + (0 if self.pending else now - self.idle_since)

    def add(self, step: PendingStep, now: float) -> None:
        self._idle, self.count = self.idle_seconds(now), self.count + 1
        self.pending[step.id] = step
        for rank in step.ranks:
            self._queues[rank].append(step)
            if len(self._queues[rank]) == 1:
                self._start_next(rank, now)

    def current(self, rank: int) -> PendingStep | None:
        queue = self._queues[rank]
        return queue[0] if queue and rank not in self.paused else None

    def busy_with(self, rank: int) -> PendingStep | None:
        """Its current step or, between steps, the oldest call that it has deferred."""
        return self.current(rank) or next(iter(self._deferred.get(rank, {}).values()), None)

    def oldest(self) -> PendingStep | None:
        """A call of which only futures are left comes last: they may wait for the later ones."""
        steps = self.pending.values()
        unended = (step for step in steps if not step.waiting <= step.deferred)
        return next(unended, None) or next(iter(steps), None)

    def ends_by_exiting(self, rank: int) -> bool:
        """Whether status 0 answers the rank's current step, as after `os._exit(0)` in a script."""
        step = self.current(rank)
        return step is not None and step.action == Action.SCRIPT

    def progressed(self, rank: int, now: float) -> None:
        if step := self.current(rank):
            step.progressed = now
        for step in self._deferred.get(rank, {}).values():
            step.progressed = now

    def defer(self, deferred: Deferred, now: float) -> None:
        step = self._deferred[deferred.rank][deferred.step] = self._queues[deferred.rank].popleft()
        step.deferred.add(deferred.rank)
        step.progressed = now
        self._start_next(deferred.rank, now)

    def done(self, done: Done, now: float) -> PendingStep:
        step = self._answer(done, now)
        step.values[done.rank] = done.value
        for key, _, count, _ in done.marks:
            step.counts[key] = max(count, step.counts.get(key, 0))
        if done.exhausted:
            step.exhausted += (done.rank,)
        if done.rank not in step.deferred:
            self._start_next(done.rank, now)
        return step

    def failed(self, failed: Failed, now: float) -> PendingStep:
        """For an error that may be recoverable. The rank is paused until that is decided."""
        step = self._answer(failed, now)
        if failed.rank not in step.deferred:
            self.paused[failed.rank] = step
        step.errors[failed.rank] = failed.error
        if failed.recovery == Recovery.SKIPPED:
            step.skipped += (failed.rank,)
        elif failed.recovery == Recovery.UNANIMOUS:
            step.tentative[failed.rank] = now
        return step

    def _answer(self, answer: Done | Failed, now: float) -> PendingStep:
        assert answer.step is not None
        deferred = self._deferred.get(answer.rank)
        step = (deferred and deferred.pop(answer.step, None)) or self._queues[answer.rank].popleft()
        step.waiting.remove(answer.rank)
        step.progressed = now
        if answer.comm:
            step.comms[answer.rank] = answer.comm
        return step

    def retire(self, step: PendingStep, now: float) -> tuple[int, ...]:
        """Returns the ranks that it had paused."""
        del self.pending[step.id], self.running[step.id]
        self.idle_since = now
        paused = tuple(rank for rank in step.errors if rank not in step.deferred)
        for rank in paused:
            del self.paused[rank]
            self._start_next(rank, now)
        return paused

    def _start_next(self, rank: int, now: float) -> None:
        if step := self.current(rank):
            step.unstarted -= 1
            if not step.unstarted:
                step.began = step.progressed = now
                self.running[step.id] = step
