"""What a rank runs: first its start-up phases, then either a worker's calls or one script."""

import abc
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from ..diagnosis.evidence import Failed
from ..model.spec import BUILT_IN_PHASES
from ..protocol.messages import Action, Done, Step
from ..wire.serialization import deserialize
from . import debugger
from .context import RankContext
from .deferred import LateAnswer
from .executor import StepExecutor
from .hosting_interface import Hosting
from .peers.messenger import Messenger
from .startup.phases import Phases
from .startup.rendezvous import AGENT_STORE


class RankParts(NamedTuple):
    ctx: RankContext
    hosting: Hosting
    executor: StepExecutor
    phases: Phases
    messenger: Messenger
    #: Returns when what the rank has written so far has been printed.
    flush_output: Callable[[], None]


class Workload(abc.ABC):
    def __init__(self, parts: RankParts) -> None:
        self._ctx, self._hosting, self._executor = parts.ctx, parts.hosting, parts.executor
        self._phases, self._messenger = parts.phases, parts.messenger
        self._flush_output = parts.flush_output

    @abc.abstractmethod
    def run(self, step: Step) -> Done | Failed | LateAnswer: ...

    def report_failure(self, failed: Failed) -> bool:
        """Returns whether the rank exits now, rather than wait to be resumed or killed."""
        self._ctx._send(failed)
        return False


class Startup(Workload):
    def run(self, step: Step) -> Done:
        value = None
        if step.name in BUILT_IN_PHASES:
            with self._hosting.around_phase(step.name):
                value = getattr(self._phases, step.name)()
        self._executor.run_phase(step)
        return Done(self._ctx.rank, step.id, value)


class WorkerWorkload(Workload):
    """Calls and streams, and then the three steps of a close."""

    def run(self, step: Step) -> Done | Failed | LateAnswer:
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
        return Done(self._ctx.rank, step.id, value)

    def _join_threads(self, limit: float) -> None:
        if threads := self._hosting.join_threads(limit):
            self._ctx._notice(
                f"rank {self._ctx.rank} exits without its thread {', '.join(threads[:3])}, which "
                "outlasted Timeouts.drain. End it in the worker's close(), or make it a daemon"
            )


class ScriptWorkload(Workload):
    """One step, after which the process ends as under `python`, whether or not it failed."""

    def run(self, step: Step) -> Done:
        os.environ[AGENT_STORE] = "True"  # As torchrun spells it.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        debugger.install(self._ctx, self._flush_output)
        try:
            self._executor.finish(deserialize(step.payload)(self._ctx))
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
        self._end()
        return Done(self._ctx.rank, step.id)

    def report_failure(self, failed: Failed) -> bool:
        # The abort's SIGTERM is for scripts that still run. This one's handler must not see it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._ctx._send(failed)
        self._end()
        return True

    def _end(self) -> None:
        self._hosting.join_threads(None)
        self._hosting.run_exit_hooks()
