"""vLLM's executor interface, on a group."""

import atexit
import contextlib
import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_torch_threads_for_runtime
from vllm.v1.executor import abstract

from ..control.api.group import BlockingGroup
from ..control.api.requests import name_of
from ..control.api.start import start_blocking
from ..launchers.local import Local
from ..model.errors import GroupError
from ..model.spec import Phase, check_seconds
from ..model.text import printable, shorten
from . import encoder_cache, frontend, start_method
from .futures import RpcFuture
from .handover import frontend_pid
from .release import OutputGate
from .reporting import Reporter
from .script import script_phases
from .settings import EngineSettings
from .worker.runner import WorkerRunner, init_device, load_model


def _close(group: BlockingGroup) -> None:
    if threading.current_thread().name.startswith("coordinator-"):
        # The collector has run on a thread that the close would wait for.
        threading.Timer(0, _close, [group]).start()
        return
    with contextlib.suppress(GroupError):  # The reporter has logged it.
        group.close()


class Executor(abstract.Executor):  # type: ignore[misc]
    """Runs vLLM's workers as a group, which names the rank at fault. vLLM builds and calls it."""

    supports_pp = True

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        config, parallel = self.vllm_config, self.parallel_config
        settings = EngineSettings(config)
        self._limits, launcher = settings.spec.timeouts, settings.launcher()
        if isinstance(launcher, Local):
            frontend.borrow_agent(launcher, config.instance_id)
        if config.ec_transfer_config:
            encoder_cache.expect_all_reports(Executor)
        known, wanted = ModelRegistry.models, self.model_config.architectures
        models = {name: known[name] for name in wanted if name in known}  # Perhaps the user's own.
        limit, on_ray = self._limits.phase, settings.on_ray
        phases = [Phase("init_device", init_device), Phase("load_model", load_model)]
        self._reporter = Reporter(config.instance_id)
        self._group = start_blocking(
            settings.spec,
            worker=partial(WorkerRunner, config, models=models, limit=limit, on_ray=on_ray),
            phases=phases if on_ray else [*script_phases(), *phases],
            launcher=launcher,
            on_event=self._reporter,
            owner=frontend_pid(),
        )
        self._gate = OutputGate(self._group)
        self._finalizer = weakref.finalize(self, _close, self._group)
        atexit.register(self._finalizer)  # Ahead of the abort of groups that are still open.
        self._serving = False
        last_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        self._output_rank = parallel.world_size - last_stage
        set_torch_threads_for_runtime()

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
        recover = Exception if self._serving else None
        calls = self._group.options(name=name, timeout=limit, recover=recover)
        call = calls.submit("call", method, args, kwargs or {})
        future = RpcFuture(call, name, partial(self._gate.release, name, None), timeout)
        return future if non_block else future.result()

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
        return self._step("execute_dummy_batch").result()

    def take_draft_token_ids(self) -> Any:
        return self._step("take_draft_token_ids").result()

    def _step(
        self,
        name: str,
        *args: Any,
        aggregate: bool = False,
        and_sample: bool = False,
        empty: bool = False,
    ) -> RpcFuture:
        """Any error in one ends the group."""
        gather = aggregate and bool(self.kv_output_aggregator or self.ec_output_aggregator)
        rank = None if gather else self._output_rank
        call = self._group.options(name=name).submit("step", name, args, rank, and_sample)
        release = partial(self._gate.release, name, (name, and_sample, empty))
        combine = self._aggregate if gather else itemgetter(self._output_rank)
        return RpcFuture(call, name, release, combine=combine)

    def _aggregate(self, outputs: list[Any]) -> Any:
        """Each connector's aggregator merges its part into the output rank's result."""
        output = outputs[self._output_rank]
        for aggregator in filter(None, (self.kv_output_aggregator, self.ec_output_aggregator)):
            output = aggregator.aggregate(outputs, output_rank=self._output_rank)
        return output

    def check_health(self) -> None:
        self.collective_rpc("check_health", timeout=10)

    def shutdown(self) -> None:
        atexit.unregister(self._finalizer)
        self._finalizer()


frontend.install(Executor)
start_method.hand_down()
