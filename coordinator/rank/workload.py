"""What a rank runs: first its start-up phases, then a worker's calls. `script/` runs a script."""

from ..diagnosis.evidence import Failed
from ..model.spec import BUILT_IN_PHASES
from ..protocol.messages import Action, Done, Step
from .context import RankContext
from .deferred import LateAnswer
from .executor import StepExecutor
from .hosting_interface import Hosting
from .peers.messenger import Messenger
from .startup.phases import Phases


class Workload:
    """Runs a rank's steps: its phases, then calls and streams, and last the three of a close."""

    def __init__(
        self,
        ctx: RankContext,
        hosting: Hosting,
        executor: StepExecutor,
        phases: Phases,
        messenger: Messenger,
    ) -> None:
        self._ctx, self._hosting, self._executor = ctx, hosting, executor
        self._phases, self._messenger = phases, messenger

    def _run_phase(self, step: Step) -> Done:
        value = None
        if step.name in BUILT_IN_PHASES:
            with self._hosting.around_phase(step.name):
                value = getattr(self._phases, step.name)()
        self._executor.run_phase(step)
        return Done(self._ctx.rank, step.id, value, marks=self._executor.marks())

    def run(self, step: Step) -> Done | Failed | LateAnswer:
        if step.action == Action.PHASE:
            return self._run_phase(step)
        if step.action <= Action.SHUT:
            return self._executor.run_call(step)
        value = None
        if step.action == Action.CLOSE:
            self._executor.close_worker()
            self._phases.finish_gpu_work()
            value = self._hosting.has_threads()
        elif step.action == Action.JOIN:
            self._join_threads(step.payload)
        else:
            self._messenger.close()  # Or a slow exit would keep dialling peers that have gone.
            self._join_threads(step.payload / 2)  # Those that the last messages have started.
            self._hosting.leave()
            self._hosting.run_exit_hooks()
        return Done(self._ctx.rank, step.id, value, marks=self._executor.marks())

    def _join_threads(self, limit: float) -> None:
        if threads := self._hosting.join_threads(limit):
            self._ctx._notice(
                f"rank {self._ctx.rank} exits without its thread {', '.join(threads[:3])}, which "
                "outlasted Timeouts.drain. End it in the worker's close(), or make it a daemon"
            )
