"""While a rank is at a debugger's prompt, no step's clock runs."""

from ..messages import Debugging
from ..step_tracker import StepTracker


class DebuggerPause:
    def __init__(self, steps: StepTracker) -> None:
        self._steps = steps
        self._ranks: set[int] = set()
        self._since = 0.0

    @property
    def active(self) -> bool:
        return bool(self._ranks)

    def hear(self, now: float, news: Debugging) -> None:
        for step in self._steps.running.values() if self._ranks else ():
            step.progressed += now - max(self._since, step.progressed)
        self._since = now
        self._ranks = self._ranks | {news.rank} if news.at_prompt else self._ranks - {news.rank}
