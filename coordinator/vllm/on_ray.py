"""The launcher for an engine that is in a placement group, or was given Ray's address."""

import os
import sys
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from ..launchers.ray.launchers import Ray
from ..model.errors import SpecError

#: These name interfaces, which differ between hosts.
_PER_HOST = {"NCCL_SOCKET_IFNAME"}


def placement_group(parallel: Any) -> Any:
    if parallel.placement_group is not None:
        return parallel.placement_group
    ray = sys.modules.get("ray")
    return ray.util.get_current_placement_group() if ray and ray.is_initialized() else None


def variables() -> dict[str, str]:
    """Those of the engine's that vLLM passes to workers on other hosts."""
    from vllm.ray.ray_env import get_env_vars_to_copy
    from vllm.v1.executor.ray_utils import WORKER_SPECIFIC_ENV_VARS

    more = set(current_platform.additional_env_vars)
    names = get_env_vars_to_copy(WORKER_SPECIFIC_ENV_VARS | _PER_HOST, more, "the ranks")
    return {name: os.environ[name] for name in names if name in os.environ}


def launcher(parallel: Any, group: Any, address: str | None, **options: Any) -> Ray:
    import ray

    options["runtime_env"] = dict(parallel.ray_runtime_env or {}) or None
    if group is None:
        return Ray(address, **options)
    if not ray.is_initialized():  # The engine is an actor's child, for which vLLM sets RAY_ADDRESS.
        ray.init(address or "auto", runtime_env=options["runtime_env"])
    return Ray(placement_group=group, bundles=_bundles(group, parallel.world_size), **options)


def _bundles(group: Any, world_size: int) -> list[int]:
    """By rank. Neighbouring ranks, which communicate most, share a node."""
    import ray

    if given := envs.VLLM_RAY_BUNDLE_INDICES:
        if not all(index.strip().isdecimal() for index in given.split(",")):
            raise SpecError(f"VLLM_RAY_BUNDLE_INDICES must be like '0,1', not {given!r}")
        return list(map(int, given.split(",")))
    resource = current_platform.ray_device_key or "CPU"
    usable = [index for index, bundle in enumerate(group.bundle_specs) if bundle.get(resource)]
    if len(usable) < world_size:
        raise SpecError(
            f"the engine has {world_size} ranks, but only {len(usable)} of its placement group's "
            f"bundles have a {resource}. Give each rank one, or set VLLM_RAY_BUNDLE_INDICES"
        )
    nodes = ray.util.placement_group_table(group).get("bundles_to_node_id", {})
    here = ray.get_runtime_context().get_node_id()
    usable.sort(key=lambda index: (nodes.get(index) != here, nodes.get(index, "")))
    return usable[:world_size]
