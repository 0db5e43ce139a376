"""A supervisor's calls, which a rank gets one at a time.

Ranks run what they are sent without a barrier, so any call that was sent may have started. One that
is still held here when the group fails has provably not, and can go to the next group.

A stream's first item is asked for together with its opening, so that no call comes between them. If
the opening is refused, that request is not sent, and gets its errors.
"""

from collections import deque
from collections.abc import Callable, Sequence

from ..diagnosis.evidence import RankError
from .commands import Out, Resolve
from .messages import Action, Step
from .step_tracker import PendingStep, StepTracker


class HeldCalls:
    def __init__(
        self,
        steps: StepTracker,
        everyone: Sequence[int],
        dispatch: Callable[[float, Step, float], None],
        out: Out,
    ) -> None:
        self._steps, self._everyone, self._dispatch, self._out = steps, everyone, dispatch, out
        #: Each with its time limit. While there is any, some step is pending.
        self.queue: deque[tuple[Step, float]] = deque()
        #: The ranks that they are for.
        self._wanted: set[int] = set()
        self._sent: list[PendingStep] = []
        self._refused: dict[int, dict[int, RankError]] = {}

    @property
    def has_calls(self) -> bool:
        """Whether `release` has work. Until it has run, a call that ended keeps its results."""
        return bool(self.queue or self._sent)

    def add(self, step: Step, limit: float) -> None:
        self.queue.append((step, limit))
        self._wanted.update(step.ranks or self._everyone)

    def release(self, now: float) -> bool:
        """Sends each call whose ranks have ended the earlier ones. Whether there was any."""
        for sent in self._sent:
            if sent.action == Action.OPEN and sent.errors and not self._occupies(sent):
                self._refused[sent.id] = sent.errors
        self._sent = [step for step in self._sent if self._occupies(step)]
        taken, before = set[int]().union(*(step.ranks for step in self._sent)), len(self._sent)
        passed = []
        while self.queue and not taken >= self._wanted:
            step, limit = self.queue.popleft()
            if step.action == Action.NEXT and (errors := self._refused.pop(step.payload, None)):
                self._out(Resolve(step.id, {}, errors))
                continue
            if taken.isdisjoint(ranks := step.ranks or self._everyone):
                self._dispatch(now, step, limit)
                self._sent.append(self._steps.pending[step.id])
            else:
                passed.append((step, limit))
            taken.update(ranks)
        self.queue.extendleft(reversed(passed))
        if not self.queue:
            self._wanted.clear()
        return len(self._sent) > before

    def _occupies(self, step: PendingStep) -> bool:
        """A rank that only owes a future is free."""
        only_futures = step.deferred and step.waiting <= step.deferred
        return step.id in self._steps.pending and not only_futures
