"""Replaces an engine's failed group, between two of its steps. It needs no vLLM.

All of it runs on the engine's thread. So the engine never has steps on two groups at once, and its
scheduler is reset while nothing else looks at it.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ...model.errors import FailureKind, GroupError
from ...protocol.restarts import RestartPolicy
from ..groups import WorkerGroup
from ..reporting import Reporter, logger
from .engine import EngineCore, StepResult
from .failures import FailureCount
from .journal import Journal
from .replacements import Replacements, UnlikeWorkers
from .status import EngineStatus
from .suspects import Suspects


@contextlib.contextmanager
def _ended_on_error(group: WorkerGroup) -> Iterator[None]:
    """Until it serves, nobody else would end it after a Ctrl-C, for example."""
    try:
        yield
    except BaseException:
        group.dismiss()
        raise


class Restarter:
    def __init__(
        self,
        engine: EngineCore,
        status: EngineStatus,
        journal: Journal,
        replacements: Replacements,
        policy: RestartPolicy,
        reporter: Reporter,
    ) -> None:
        """`status` has the group that serves, and its standby."""
        self._engine, self._status, self._journal = engine, status, journal
        self._replacements, self._reporter = replacements, reporter
        self._failures, self._suspects = FailureCount(policy), Suspects()
        #: The errors of requests, which the next step's result takes to their front ends.
        self._unsent: list[tuple[int, Any]] = []
        self._is_in_a_step = False
        self._final: GroupError | None = None
        reporter.is_final = False
        self._serve_with(status.group)
        engine.intercept(self._step, lambda: bool(self._unsent or status.group.error))

    def recover_between_steps(self) -> bool:
        """If the group has failed, and no step is being run. Returns whether it has done so."""
        if self._is_in_a_step or not (error := self._status.group.error):
            return False
        self._recover(error)
        return True

    def _step(self, own_step: Callable[[], StepResult]) -> StepResult:
        self.recover_between_steps()
        if self._unsent:
            return dict([self._unsent.pop(0)]), False
        self._is_in_a_step = True
        try:
            outputs, has_run = own_step()
        except GroupError as error:
            self._is_in_a_step = False
            self._recover(error)
            return {}, False
        finally:
            self._is_in_a_step = False
        if self._failures.first_cause and any(each.outputs for each in (outputs or {}).values()):
            self._failures.note_progress()
        if self._suspects.requests:
            self._review_suspects()
        return outputs, has_run

    def _review_suspects(self) -> None:
        self._suspects.note_progress(self._engine.tokens_of(self._suspects.requests))
        self._engine.admit(self._suspects.most_admitted(self._engine.running))

    def _recover(self, error: GroupError) -> None:
        if self._final:
            raise self._final
        engine, failed = self._engine, self._status.group
        with self._status.paused(), engine.waiting():
            culprit = self._suspects.note_failure(engine.under_way())
            if obstacle := self._obstacle(error):
                self._give_up(error, obstacle)
            prompt = engine.prompt_of(culprit.request) if culprit else 0
            if culprit:
                self._fail_request(culprit.request, error)
            self._review_suspects()
            ready_for = time.monotonic() - self._serving_since
            while True:
                restarts, reason, delay = self._failures.decide(error, ready_for, culprit, prompt)
                if not restarts or engine.is_stopping:
                    self._give_up(self._failures.first_cause or error, reason)
                self._status.restarts[error.kind] += 1
                try:
                    self._serve_with(self._replace(failed, reason, delay))
                    return
                except UnlikeWorkers as unlike:
                    self._give_up(error, str(unlike))
                except GroupError as again:
                    error, ready_for, culprit = again, 0.0, None

    def _obstacle(self, error: GroupError) -> str:
        if error.kind is FailureKind.ABORTED or self._engine.is_stopping:
            return "the engine is ending"
        engine = self._engine
        return self._journal.obstacle() or engine.obstacle() or engine.forget_the_workers()

    def _fail_request(self, id: str, error: GroupError) -> None:
        logger.error("Request %r has ended group after group, so it fails", id)
        # The report stays in the log, since it tells of the server's hosts and code.
        message = f"The model's workers failed each time that they ran this request ({error.kind})."
        self._unsent.append(self._engine.fail_request(id, message))
        self._status.failed_requests += 1

    def _replace(self, failed: WorkerGroup, reason: str, delay: float) -> WorkerGroup:
        began, standby = time.monotonic(), self._status.standby
        if group := standby and standby.take(failed):
            logger.warning("A standby takes over (%s)", reason)
        else:
            logger.warning("Starting new ranks%s (%s)", f" in {delay:g} s" if delay else "", reason)
            failed.wait_until_reaped()
            time.sleep(max(began + delay - time.monotonic(), 0))
            # A model that is broken then fails in its start, and no request is blamed for that.
            group = self._replacements.prepare(standby=False, is_tried=self._failures.is_repeated)
            with _ended_on_error(group):
                self._replacements.start(group)
        with _ended_on_error(group):
            self._replacements.catch_up(group)
        logger.info("The engine goes on after %.2f s", time.monotonic() - began)
        return group

    def _serve_with(self, group: WorkerGroup) -> None:
        group.on_failure = self._engine.wake
        self._status.group, self._serving_since = group, time.monotonic()

    def _give_up(self, error: GroupError, why: str) -> NoReturn:
        self._final = error
        if not self._engine.is_stopping:
            error.hints += (f"The ranks were not started again: {why}.",)
            logger.error("The ranks are not started again: %s. The cause: %s", why, error.summary)
            self._reporter.end_engine(error)
        raise error
