"""A rank's worker: holds vLLM's own, takes it through its start, and runs its methods."""

import asyncio
import contextlib
import os
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from vllm.distributed import destroy_distributed_environment, destroy_model_parallel, get_pp_group
from vllm.envs import enable_envs_cache
from vllm.logger import configure_logging
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.tracing import maybe_init_worker_tracer
from vllm.utils.network_utils import get_distributed_init_method
from vllm.utils.torch_utils import set_random_seed
from vllm.utils.watch_dog import get_watch_dog, start_watch_dog
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.executor.vllm_net_devices import set_worker_net_device
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ...diagnosis.evidence import Failed
from ...rank.context import RankContext
from ...system.executors import SerialExecutor
from ...wire.exceptions import capture
from ..calls.tallies import TalliedOutput, Tally
from ..reporting import logger
from . import collectives, numa, shared_memory, weights
from .activity import ActivityWatch
from .operations import OperationCounter
from .passes import PassCounter


def init_device(ctx: RankContext) -> None:
    ctx.worker.init_device()


def load_model(ctx: RankContext) -> Any:
    return ctx.worker.load_model()


class WorkerRunner:
    def __init__(
        self,
        config: Any,
        ctx: RankContext,
        *,
        models: dict[str, Any],
        limit: float,
        on_ray: bool,
        always_warms_up: bool = False,
    ) -> None:
        """`models` are entries of the registry. `limit` is on a start's time without progress."""
        config.kernel_config.enable_jit_warmup |= always_warms_up
        ModelRegistry.models.update(models)
        self._ctx, self._config, parallel = ctx, config, config.parallel_config
        ctx._skips_teardown = True  # It would take seconds, and `close` has released everything.
        self._activity = ActivityWatch(ctx, limit)
        self._outputs: SerialExecutor | None = None
        self._passes: PassCounter | None = None
        self._operations: OperationCounter | None = None
        self._idle = contextlib.ExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._poll: asyncio.TimerHandle | None = None
        if config.logging_config:
            configure_logging(config.logging_config)
        if on_ray:  # The rank sees the GPUs of its node's bundles, and no others.
            parallel.assigned_physical_gpu_ids = None
            type(parallel).get_local_gpu_index = lambda _, local_rank, *__, **___: local_rank
        elif parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        if parallel.numa_bind and not on_ray:
            numa.bind(parallel, ctx.local_rank)
        set_worker_net_device(ctx.local_rank, config)
        maybe_init_worker_tracer("vllm.worker", "worker", f"Worker_{ctx.rank}")
        store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        arguments = {
            "vllm_config": config,
            "local_rank": ctx.local_rank,
            "rank": ctx.rank,
            "distributed_init_method": get_distributed_init_method(*store),
            "is_driver_worker": ctx.rank % parallel.tensor_parallel_size == 0,
            "shared_worker_lock": shared_memory.HostLock(),
        }
        self._worker = WorkerWrapperBase(rpc_rank=ctx.rank, global_rank=ctx.rank)
        self._worker.init_worker([arguments] * ctx.world_size)
        self._set_title()

    def _set_title(self) -> None:
        """What vLLM's users look for in `ps` and the log. It has more to say once groups exist."""
        experts = self._config.parallel_config.enable_expert_parallel
        WorkerProc.setup_proc_title_and_log_prefix(enable_ep=experts)

    def _device_index(self) -> int:
        """The one that vLLM's worker will take. Data-parallel engines share a host's devices."""
        index: int = self._config.parallel_config.get_local_gpu_index(self._ctx.local_rank)
        if current_platform.is_cuda_alike():
            index = current_platform.logical_device_id_to_visible_device_id(index)
        return index

    def init_device(self) -> None:
        # From torch 2.15 on, a NCCL group that is given no device binds the one that this names.
        os.environ["LOCAL_RANK"] = str(self._device_index())
        with shared_memory.unnamed():
            self._worker.init_device()
        self._set_title()
        self._ctx.device = device = getattr(self._worker, "device", None) or self._ctx.device
        collectives.record(self._ctx)
        if self._config.scheduler_config.async_scheduling:
            self._outputs = SerialExecutor("outputs")
            self._outputs.put(partial(current_platform.set_device, device))

    def load_model(self) -> Any:
        self._worker.load_model()
        current_platform.update_block_size_for_backend(self._config)
        enable_envs_cache()
        start_watch_dog(f"worker_{self._ctx.rank}", self._config.watchdog_config, logger)
        self._idle.enter_context(get_watch_dog().disable())
        return self._keep_loop() if self._config.kv_transfer_config else None

    def sum_up_weights(self) -> int:
        return weights.checksum(self._worker.get_model())

    def reseed(self, number: int) -> None:
        """For the engine's `number`th further group, which must not draw the first one's seeds."""
        if (seed := self._config.model_config.seed) is not None:
            engine = self._config.parallel_config.data_parallel_index
            set_random_seed(zlib.crc32(f"{seed} {engine} {number}".encode()))

    async def _keep_loop(self) -> None:
        """The rank's loop runs between calls, on the thread that runs them."""
        self._loop = asyncio.get_running_loop()

    def call(
        self,
        method: str | bytes | Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> TalliedOutput | Future[TalliedOutput]:
        """A `collective_rpc`."""
        output = self._run(method, args, kwargs)
        if method == "compile_or_warm_up_model":
            self._begin_serving()
        return self._reply(output, self._tally(0, across_stages=False))

    def step(
        self, method: str, args: tuple[Any, ...], replying: int | None, and_sample: bool
    ) -> TalliedOutput | Future[TalliedOutput]:
        """One of the engine's steps. Only `replying` gives its output, or every rank if it is None.

        `and_sample` saves a round trip where the step leaves its sampling to a second call.
        """
        output, passes = self._run_step(method, args)
        if and_sample and output is None:
            output, _ = self._run_step("sample_tokens", (None,))
        wanted = replying in (None, self._ctx.rank)
        return self._reply(output if wanted else None, self._tally(passes, across_stages=True))

    def _begin_serving(self) -> None:
        """Counting begins only now, since stages differ in how they warm up."""
        self._activity.stop()
        if self._ctx.world_size > 1 and self._passes is None:
            worker = self._worker.worker
            stage_size = self._ctx.world_size // self._config.parallel_config.pipeline_parallel_size
            groups = collectives.torch_groups(worker)
            self._operations = OperationCounter(self._ctx, groups, stage_size)
            self._passes = PassCounter(self._ctx, worker, get_pp_group())

    def _run_step(self, method: str, args: tuple[Any, ...]) -> tuple[Any, int]:
        run = partial(self._run, method, args, {})
        if self._passes is None:
            return run(), 0
        scheduled = method == "execute_model" and args[0].total_num_scheduled_tokens > 0
        return self._passes.count(method, run, has_tokens=scheduled or method == "sample_tokens")

    def _run(
        self,
        method: str | bytes | Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self._idle.close()
        get_watch_dog().feed()
        try:
            return run_method(self._worker, method, args, kwargs)
        finally:
            self._idle.enter_context(get_watch_dog().disable())
            self._schedule_poll()

    def _tally(self, passes: int, *, across_stages: bool) -> Tally | None:
        if self._operations is None:
            return None
        return Tally(passes, self._operations.take(across_stages=across_stages))

    def _reply(self, output: Any, tally: Tally | None) -> TalliedOutput | Future[TalliedOutput]:
        if not isinstance(output, AsyncModelRunnerOutput):
            return output, tally
        if self._outputs is None:
            return output.get_output(), tally
        return self._outputs.submit(lambda: (output.get_output(), tally))

    def _schedule_poll(self) -> None:
        if self._poll:
            self._poll.cancel()
        if self._loop and (due := self._worker.next_kv_transfer_poll_time()) is not None:
            self._poll = self._loop.call_at(due, self._poll_transfers)

    def _poll_transfers(self) -> None:
        try:
            self._worker.poll_kv_transfers()
            self._schedule_poll()
        except Exception as error:
            self._ctx._send(Failed(self._ctx.rank, None, capture(error)))

    def close(self) -> None:
        self._activity.stop()
        if self._poll:
            self._poll.cancel()
        self._worker.shutdown()
        destroy_model_parallel()
        destroy_distributed_environment()
