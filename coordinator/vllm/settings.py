"""The group that a vLLM configuration asks for, and where it runs."""

import math
import os
from collections.abc import Mapping
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, startup_omp_num_threads

from ..launchers.base import Launcher
from ..launchers.local import Local
from ..model.errors import SpecError
from ..model.spec import GroupSpec
from . import on_ray
from .options import ExecutorOptions
from .start_method import is_spawn_asked

_PRELOAD = f"{__package__}.worker.preload"
#: Each group's processes also take some memory outside their share.
_MOST_BESIDE_A_STANDBY = 0.48
_UNSUPPORTED = {
    "enable_elastic_ep": "a group's size is fixed",
    "enable_fault_tolerance": "one failed rank fails the group",
    "ray_workers_use_nsight": "its ranks are not Ray actors",
}


class EngineSettings:
    """Starts nothing. Raises `SpecError`."""

    def __init__(self, config: Any) -> None:
        self._config, self._parallel = config, config.parallel_config
        self.options = options = ExecutorOptions.read(config.additional_config)
        for flag, why in _UNSUPPORTED.items():
            if getattr(self._parallel, flag, False):
                raise SpecError(f"coordinator.vllm.Executor does not support {flag}: {why}")
        self._placement_group = on_ray.placement_group(self._parallel)
        self.on_ray = self._placement_group is not None or options.ray_address is not None
        if options.standby:
            self._require_room_for_a_standby()
        size = self._parallel.world_size
        self._envs = [on_ray.variables()] * size if self.on_ray else self._thread_variables()
        joined = self._parallel.data_parallel_size > 1  # It waits for engines that it can't see.
        timeouts = options.limits(
            phase=math.inf if joined else envs.VLLM_ENGINE_READY_TIMEOUT_S,
            call=envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
            drain=max(envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS, 1),
        )
        self.spec = GroupSpec(
            size,
            # vLLM's workers choose their own devices. On Ray, only a spec gets them reserved.
            device="cuda" if self.on_ray and current_platform.is_cuda_alike() else "cpu",
            process_group="none",
            timeouts=timeouts,
            env=self._envs.__getitem__,
            interface=options.interface,
            record=options.record,
        )

    def _require_room_for_a_standby(self) -> None:
        """With only an address of Ray's, it gets devices of its own."""
        cache = self._config.cache_config
        if self._placement_group is not None:
            raise SpecError(
                "standby needs room for a second group, and the engine's ranks fill its placement "
                "group. Use ray_address, or no standby"
            )
        has_own_size = current_platform.is_cpu() and cache.kv_cache_memory_bytes is not None
        share = cache.resolved_gpu_memory_utilization
        if not (self.on_ray or has_own_size or share <= _MOST_BESIDE_A_STANDBY):
            raise SpecError(
                f"standby needs room for a second group, and vLLM claims {share:.0%} of each "
                "device's memory for the first. Set --gpu-memory-utilization to "
                f"{_MOST_BESIDE_A_STANDBY} or less, or use no standby"
            )

    def launcher(self) -> Launcher:
        """On Ray, this connects."""
        if not self.on_ray:
            return self.local()
        address, group = self.options.ray_address, self._placement_group
        return on_ray.launcher(self._parallel, group, address, **self._launch_options())

    def local(self) -> Local:
        return Local(**self._launch_options())

    def _launch_options(self) -> dict[str, Any]:
        method = self.options.start_method
        # OpenMP binds threads as it loads, so a template would be in vain where ranks differ.
        differ = any(env != self._envs[0] for env in self._envs)
        if method == "auto" and (differ or is_spawn_asked()):
            method = "spawn"
        worker = str(self._parallel.worker_cls).rpartition(".")[0]
        preload = [_PRELOAD, *filter(None, [worker]), *self.options.preload]
        if self._parallel.tensor_parallel_size > 1 or not self._config.model_config.enforce_eager:
            preload.append(f"{_PRELOAD}_compiler")
        return {"preload": preload, "start_method": method}

    def _thread_variables(self) -> list[Mapping[str, str]]:
        """By rank, as vLLM's own executor sets them."""
        ranks = range(self._parallel.world_size)
        if current_platform.is_cpu():
            manager, before = OMPProcessManager(self._config), dict(os.environ)
            found: list[Mapping[str, str]] = []
            for rank in ranks:
                with manager.configure_omp_envs(rank=rank, local_rank=rank):
                    found.append(dict(os.environ.items() - before.items()))
            return found
        if "OMP_NUM_THREADS" in os.environ:
            return [{} for _ in ranks]
        count = startup_omp_num_threads(
            len(ranks) * max(1, self._parallel.data_parallel_size_local)
        )
        return [{"OMP_NUM_THREADS": str(count), OMP_NUM_THREADS_SET_BY_VLLM: "1"} for _ in ranks]
