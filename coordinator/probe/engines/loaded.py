"""Finds the engines that a process has loaded, and records each group that they go on to make."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ..patches import Function, replace
from ..probe import Probe
from .blocks import EngineCollectives
from .sglang import record_sglang_group
from .vllm import VllmCollectives

#: The modules that call `init_process_group`, and so are loaded by then.
_VLLM, _SGLANG = "vllm.distributed.parallel_state", "sglang.srt.distributed.parallel_state"


def record_loaded_engines(probe: Probe, undo: contextlib.ExitStack) -> None:
    def blocks_of(group: Any) -> EngineCollectives:
        device = group.device
        return EngineCollectives(probe, lambda: device)

    vllm = VllmCollectives(probe.rank, probe.world_size, undo)
    recorders: dict[str, Callable[[Any], None]] = {
        _VLLM: lambda group: vllm.record(group, blocks_of(group)),
        _SGLANG: lambda group: record_sglang_group(group, blocks_of(group)),
    }
    for module, record in recorders.items():
        if module in sys.modules and probe.recorder:
            _after_each_group(module, record, probe, undo)


def _after_each_group(
    module: str, record: Callable[[Any], None], probe: Probe, undo: contextlib.ExitStack
) -> None:
    def tell(error: Exception) -> None:
        fact = f"{module.partition('.')[0]} is not as we expect ({type(error).__name__}: {error})"
        probe.tell(fact, "so a hang in one of its own collectives may name no culprit")

    def recording(make: Function) -> Function:
        def make_group(group: Any, /, *args: Any, **kwargs: Any) -> None:
            make(group, *args, **kwargs)
            try:
                if group.world_size > 1:
                    record(group)
            except Exception as error:
                tell(error)

        return make_group

    try:
        replace(sys.modules[module].GroupCoordinator, "__init__", recording, undo)
    except AttributeError as error:
        tell(error)
