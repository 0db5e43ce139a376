"""What has been done to an engine's workers, so that new ones can be made the same.

The calls of the engine's start are repeated as they were. Of later calls, those for LoRA adapters
are repeated too, and those that change nothing are dropped. Any other makes the workers unlike any
that could be started.
"""

import os
import pickle
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

import cloudpickle

from ...model.errors import CallError, GroupError

#: After these, workers are as new ones would be, or differ only in what a restart clears anyway.
HARMLESS = frozenset(
    {"check_health", "probe_forward", "synchronize_device", "execute_dummy_batch", "profile"}
    | {"list_loras", "get_supported_tasks", "get_model_inspection", "get_encoder_timing_stats"}
    | {"get_compilation_match_table", "compute_weight_checksums", "has_incomplete_weight_update"}
    | {"supports_draft_weight_updates", "save_sharded_state", "save_tensorized_model"}
    | {"reset_mm_cache", "reset_encoder_cache", "set_kv_cache_reclaimable"}
    # The executor knows whether they are asleep now.
    | {"wake_up", "discard"}
)
_LORA = ("add_lora", "remove_lora", "pin_lora")


class WorkerCall(NamedTuple):
    name: str
    #: Its method, arguments and keywords. They are pickled, since the engine goes on changing them.
    frozen: bytes

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(pickle.loads(self.frozen))


#: The name, size and time of each file.
_Files = frozenset[tuple[str, int, int]]


def _files_in(folder: str) -> _Files:
    """Nothing if it is not on this host, or is a name on a hub."""
    try:
        with os.scandir(folder) as entries:
            return frozenset((e.name, e.stat().st_size, e.stat().st_mtime_ns) for e in entries)
    except OSError:
        return frozenset()


class _Adapter(NamedTuple):
    folder: str
    files: _Files
    #: The call that added it, and then the one that pinned it.
    calls: list[WorkerCall]


class Journal:
    def __init__(self, also_harmless: Collection[str] = ()) -> None:
        self._harmless = HARMLESS.union(also_harmless)
        self.start: list[WorkerCall] = []
        self.is_starting = True
        #: The later calls that may have changed the workers, and whose end has not been looked at.
        self._open: list[tuple[str, tuple[Any, ...], Future[Any]]] = []
        self._adapters: dict[int, _Adapter] = {}
        self._obstacle = ""

    def is_repeatable(self, method: object) -> bool:
        """Whether a call that was cut short by a failure can be made again on new workers."""
        return self._is_harmless(method) or method in _LORA

    def _is_harmless(self, method: object) -> bool:
        return isinstance(method, str) and method in self._harmless

    def note(self, name: str, arguments: tuple[Any, ...], ending: Future[Any]) -> None:
        """`ending` is the call's future, which has the ranks' results or their error."""
        method, args, kwargs = arguments
        if self.is_starting:
            self.start.append(WorkerCall(name, cloudpickle.dumps(arguments)))
            return
        keeps_its_weights = method == "sleep" and kwargs.get("level", (*args, 1)[0]) == 1
        if not (self._obstacle or self._is_harmless(method) or keeps_its_weights):
            self._open.append((name, arguments, ending))
        self.settle_ended_calls()

    def settle_ended_calls(self) -> None:
        while self._open and self._open[0][2].done():
            self._settle(*self._open.pop(0))

    def obstacle(self) -> str:
        """For workers that have failed: why new ones can't be made like them, if they can't."""
        while self._open:
            self._settle(*self._open.pop(0))
        for id, adapter in list(self._adapters.items()):
            files = _files_in(adapter.folder)
            # vLLM's server unloads one without telling the workers.
            if adapter.files and not files:
                del self._adapters[id]
            elif files != adapter.files:
                return f"the files of the adapter in {adapter.folder!r} have changed since its load"
        return self._obstacle

    @property
    def since_the_start(self) -> list[WorkerCall]:
        return [call for adapter in self._adapters.values() for call in adapter.calls]

    def _settle(self, name: str, arguments: tuple[Any, ...], ending: Future[Any]) -> None:
        method, args, _ = arguments
        if _has_left_no_trace(ending.exception()):
            return
        if method in _LORA and args:
            self._note_adapter(WorkerCall(name, cloudpickle.dumps(arguments)), args[0], ending)
        elif not self._obstacle:
            self._obstacle = (
                f"the call {name!r} may have changed the workers, and new ones would lack that. "
                "If it changes nothing, name it in harmless_calls"
            )

    def _note_adapter(self, call: WorkerCall, adapter: Any, ending: Future[Any]) -> None:
        """A worker that lacks an adapter loads it for the request that names it."""
        if ending.exception():
            return
        if call.name == "add_lora":
            id, folder, files = adapter.lora_int_id, adapter.lora_path, _files_in(adapter.lora_path)
            pin = self._adapters[id].calls[1:] if id in self._adapters else []
            # One that was loaded from earlier files in that folder has been replaced.
            known = self._adapters.items()
            self._adapters = {i: a for i, a in known if a.folder != folder or a.files == files}
            self._adapters[id] = _Adapter(folder, files, [call, *pin])
        elif call.name == "remove_lora":
            self._adapters.pop(adapter, None)
        elif adapter in self._adapters:
            self._adapters[adapter].calls[1:] = [call]


def _has_left_no_trace(error: BaseException | None) -> bool:
    """The caller has been told that it failed, and its workers are gone or have no such method."""
    if isinstance(error, CallError):
        return bool(error.errors) and all(
            type(e) is NotImplementedError for e in error.errors.values()
        )
    return isinstance(error, GroupError)
