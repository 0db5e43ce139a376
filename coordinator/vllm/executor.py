"""vLLM's executor interface, on a group."""

import atexit
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import cloudpickle
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_torch_threads_for_runtime
from vllm.v1.engine import core
from vllm.v1.executor import abstract

from ..control.api.requests import name_of
from ..launchers.local import Local
from ..model.errors import GroupError
from ..model.spec import Phase, check_seconds
from ..model.text import printable, shorten
from . import encoder_cache, frontend, start_method
from .calls.futures import RpcFuture
from .groups import GroupRecipe, WorkerGroup
from .handover import SharedRecord, frontend_pid
from .recovery.engine import EngineCore, why_unsafe
from .recovery.journal import Journal
from .recovery.replacements import Replacements, Standby
from .recovery.restarter import Restarter
from .recovery.status import EngineStatus
from .reporting import Reporter, logger
from .script import script_phases
from .settings import EngineSettings
from .versions import untested_version
from .worker.runner import WorkerRunner, init_device, load_model


def _close(closing: contextlib.ExitStack) -> None:
    if threading.current_thread().name.startswith("coordinator-"):
        # The collector has run on a thread that the close would wait for.
        threading.Timer(0, _close, [closing]).start()
        return
    closing.close()


class Executor(abstract.Executor):  # type: ignore[misc]
    """Runs vLLM's workers as a group, which names the rank at fault. vLLM builds and calls it."""

    supports_pp = True

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        config, parallel = self.vllm_config, self.parallel_config
        settings = EngineSettings(config)
        self._options, self._limits = settings.options, settings.spec.timeouts
        launcher = settings.launcher()
        if config.ec_transfer_config:
            encoder_cache.expect_all_reports(Executor)
        known, wanted = ModelRegistry.models, self.model_config.architectures
        models = {name: known[name] for name in wanted if name in known}  # Perhaps the user's own.
        limit, on_ray = self._limits.phase, settings.on_ray
        phases = [Phase("init_device", init_device), Phase("load_model", load_model)]
        phases = phases if on_ray else [*script_phases(), *phases]
        worker = partial(WorkerRunner, config, models=models, limit=limit, on_ray=on_ray)
        self._reporter = Reporter(config.instance_id)
        self._recipe = GroupRecipe(settings.spec, phases, launcher, self._reporter, frontend_pid())
        self._journal = Journal(self._options.harmless_calls)
        self._frozen_worker = cloudpickle.dumps(worker)
        self._restarter: Restarter | None = None
        with contextlib.ExitStack() as closing:
            closing.enter_context(launcher)  # It keeps the template warm for a restart.
            if isinstance(launcher, Local):
                frontend.borrow_agent(launcher, config.instance_id)
            (group := WorkerGroup(self._recipe, worker)).start()
            self._status = EngineStatus(group, self._reporter, self._options.unhealthy_after)
            closing.callback(self._status.close)
            self._finalizer = weakref.finalize(self, _close, closing.pop_all())
        atexit.register(self._finalizer)  # Ahead of the abort of groups that are still open.
        self._serving = False
        last_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        self._output_rank = parallel.world_size - last_stage
        set_torch_threads_for_runtime()

    def _serve(self, engine: Any) -> None:
        """Its engine has started."""
        options, status, journal = self._options, self._status, self._journal
        journal.is_starting = False
        if record := SharedRecord.find("status", self.vllm_config.instance_id):
            status.publish(record, self.parallel_config.data_parallel_index or 0)
        if options.max_restarts == 0:
            return
        if (version := untested_version()) and options.max_restarts is None:
            why = f"it is untested with vLLM {version}; set max_restarts to try it"
        else:
            why = why_unsafe(engine)
        if why:
            logger.warning("Recovery is off, so a failed rank ends the engine: %s", why)
            return
        weights, policy = status.group.ask("sum_up_weights"), options.restart_policy()
        replacements = Replacements(self._recipe, self._frozen_worker, journal, weights)
        self._restarter = Restarter(
            EngineCore(engine), status, journal, replacements, policy, self._reporter
        )
        if options.standby:
            status.standby = Standby(replacements, policy)

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        self._reporter.on_failure(callback)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self._serving = True
        return times

    def collective_rpc(
        self,
        method: str | bytes | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        """Once the engine serves, an error or a timeout ends only the call, where that is safe."""
        name = "function" if isinstance(method, bytes) else name_of(method)
        name = printable(shorten(name, 100)) or "''"
        if timeout is None:
            limit = math.inf if self._serving else self._limits.phase
        else:
            check_seconds("timeout", timeout, zero=True)
            limit = max(timeout, self._limits.call)
        arguments = method, args, kwargs or {}

        def submit() -> RpcFuture:
            group = self._status.group
            call, future = group.call(
                name, arguments, limit, recovers=self._serving, timeout=timeout
            )
            self._journal.note(name, arguments, call)
            return future

        self._recover()
        if non_block:
            return submit()
        try:
            return submit().result()
        except GroupError:
            if not (self._journal.is_repeatable(method) and self._recover()):
                raise
            return submit().result()
        finally:
            self._journal.settle_ended_calls()  # While an adapter's files are as it was loaded.

    def _recover(self) -> bool:
        """Returns whether the group had failed, and has been replaced."""
        return self._restarter is not None and self._restarter.recover_between_steps()

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        # With one batch at a time the engine would wait, only to ask for `sample_tokens(None)`.
        alone = self.vllm_config.max_concurrent_batches == 1
        and_sample = alone and not scheduler_output.has_structured_output_requests
        future = self._step(
            "execute_model",
            scheduler_output,
            aggregate=True,
            and_sample=and_sample,
            empty=not scheduler_output.total_num_scheduled_tokens,
        )
        return future if non_block else future.result()

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        future = self._step("sample_tokens", grammar_output, aggregate=True)
        return future if non_block else future.result()

    def execute_dummy_batch(self) -> Any:
        self._recover()
        return self._step("execute_dummy_batch").result()

    def take_draft_token_ids(self) -> Any:
        try:
            return self._step("take_draft_token_ids").result()
        except GroupError:
            if self._restarter is None:
                raise
            # The engine may hold tokens that it has yet to send. Its next step recovers.
            return None

    def _step(
        self,
        name: str,
        *args: Any,
        aggregate: bool = False,
        and_sample: bool = False,
        empty: bool = False,
    ) -> RpcFuture:
        gather = aggregate and bool(self.kv_output_aggregator or self.ec_output_aggregator)
        rank = None if gather else self._output_rank
        combine = self._aggregate if gather else itemgetter(self._output_rank)
        kind = name, and_sample, empty
        return self._status.group.step(name, kind, (args, rank, and_sample), combine)

    def _aggregate(self, outputs: list[Any]) -> Any:
        """Each connector's aggregator merges its part into the output rank's result."""
        output = outputs[self._output_rank]
        for aggregator in filter(None, (self.kv_output_aggregator, self.ec_output_aggregator)):
            output = aggregator.aggregate(outputs, output_rank=self._output_rank)
        return output

    def check_health(self) -> None:
        self.collective_rpc("check_health", timeout=10)

    def shutdown(self) -> None:
        self._restarter = None
        atexit.unregister(self._finalizer)
        self._finalizer()


def _tell_executors_of_their_engine() -> None:
    """vLLM gives an executor no way to its engine. Engines of other executors behave as before."""
    construct = core.EngineCore.__init__

    @functools.wraps(construct)
    def construct_and_tell(engine: Any, *args: Any, **kwargs: Any) -> None:
        construct(engine, *args, **kwargs)
        if isinstance(engine.model_executor, Executor):
            engine.model_executor._serve(engine)

    core.EngineCore.__init__ = construct_and_tell


_tell_executors_of_their_engine()
frontend.install(Executor)
start_method.hand_down()
