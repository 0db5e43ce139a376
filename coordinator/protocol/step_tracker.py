"""The steps that ranks owe an answer to.

Each rank runs its steps in order, so a step starts on a rank when that rank ends the one before. A
step's clock runs only once every rank has started it: until then, a rank that waits in it may be
waiting for a peer that is still busy with an earlier step. The oldest step is always running, so
some deadline always is.
"""

from collections import deque
from collections.abc import Sequence

from ..diagnosis.evidence import RankError
from .messages import Action, CommSummary, Payload, Step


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
        self.jobs: dict[int, PendingStep] = {}
        #: The jobs whose clock runs.
        self.running: dict[int, PendingStep] = {}
        #: Ranks that wait for `Resume`, and the job that decides it.
        self.paused: dict[int, PendingStep] = {}
        self._queues: list[deque[PendingStep]] = [deque() for _ in range(world_size)]

    def add(self, job: PendingStep, now: float) -> None:
        self.jobs[job.id] = job
        for rank in job.ranks:
            self._queues[rank].append(job)
            if len(self._queues[rank]) == 1:
                self._start_next(rank, now)

    def current(self, rank: int) -> PendingStep | None:
        queue = self._queues[rank]
        return queue[0] if queue and rank not in self.paused else None

    def answer(self, rank: int, now: float, *, pause: bool = False) -> PendingStep:
        """The rank has ended its current step."""
        job = self._queues[rank].popleft()
        job.waiting.remove(rank)
        job.progressed = now
        if pause:
            self.paused[rank] = job
        self._start_next(rank, now)
        return job

    def retire(self, job: PendingStep, now: float) -> None:
        del self.jobs[job.id], self.running[job.id]
        for rank in job.errors:
            del self.paused[rank]
            self._start_next(rank, now)

    def _start_next(self, rank: int, now: float) -> None:
        if job := self.current(rank):
            job.unstarted -= 1
            if not job.unstarted:
                job.began = job.progressed = now
                self.running[job.id] = job
