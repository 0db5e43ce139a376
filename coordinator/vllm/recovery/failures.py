"""Counts an engine's failures against the restart policy. It needs no vLLM."""

from ...model.errors import GroupError
from ...protocol.restarts import RestartDecision, RestartPolicy
from .suspects import Culprit


class FailureCount:
    """As under a supervisor, a request that is found to kill its workers uses up no restarts."""

    def __init__(self, policy: RestartPolicy) -> None:
        self._policy = policy
        self._in_a_row = 0
        #: Since the last token: the first failure, how many there were, and the culprits' prompts.
        self.first_cause: GroupError | None = None
        self._fruitless = 0
        self._prompts: set[int] = set()

    @property
    def is_repeated(self) -> bool:
        """Whether groups have failed more than once with no token in between."""
        return self._fruitless > 1

    def note_progress(self) -> None:
        self.first_cause, self._fruitless, self._prompts = None, 0, set()

    def decide(
        self, error: GroupError, ready_for: float, culprit: Culprit | None, prompt: int = 0
    ) -> RestartDecision:
        """`prompt` is the culprit's. One that is sent again does not show a broken model."""
        self.first_cause = self.first_cause or error
        self._in_a_row = self._policy.in_a_row(self._in_a_row, ready_for)
        self._fruitless += 1
        if culprit:
            self._in_a_row = max(self._in_a_row - culprit.failures, 0)
            self._fruitless = 0
            self._prompts.add(prompt)
            if (count := len(self._prompts)) > self._policy.max_restarts:
                return RestartDecision(False, f"{count} different prompts in a row have ended them")
            return RestartDecision(True, "without the request that ends them")
        # Clients are waiting, so only groups that have served nothing draw a back-off.
        delay = self._policy.decide(min(self._fruitless, self._in_a_row)).delay
        return self._policy.decide(self._in_a_row)._replace(delay=delay)
