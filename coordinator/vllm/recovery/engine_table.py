"""All that recovery relies on in vLLM's engine.

`engine.py` uses nothing of it that has no row here. Where an installed vLLM lacks a row, recovery
is off.
"""

import importlib
import inspect
import operator
from typing import Any, NamedTuple


class Reliance(NamedTuple):
    why: str
    #: For a function: the parameters that we pass by name.
    parameters: tuple[str, ...] = ()


#: By their path from the engine core.
OF_THE_ENGINE = {
    "step_fn": Reliance("is wrapped, to recover between two steps"),
    "batch_queue": Reliance("holds steps that the lost ranks will never end"),
    "deferred_step": Reliance("likewise"),
    "model_executor.is_sleeping": Reliance("tells that the workers have given up their memory"),
    "scheduler.reset_prefix_cache": Reliance(
        "preempts every request, and forgets the cache's blocks", ("reset_running_requests",)
    ),
    "scheduler.reset_encoder_cache": Reliance("forgets the encoder's outputs"),
    "scheduler.finish_requests": Reliance("ends a request that kills its workers"),
    "scheduler.requests": Reliance("has every request"),
    "scheduler.running": Reliance("has those that are admitted"),
    "scheduler.waiting.remove_requests": Reliance("takes preempted requests out of that queue"),
    "scheduler.kv_holding_waiting.add_request": Reliance("resumes them first, also in a pause"),
    "scheduler.max_num_active_reqs": Reliance("admits suspects one at a time"),
    "scheduler._idle_step": Reliance("would keep a pipeline waiting for a lost step"),
    "scheduler.sched_step_seq": Reliance("counts the steps that were begun"),
    "scheduler.processed_step_seq": Reliance("must catch up with that"),
    "scheduler.aux_output_connector": Reliance("keeps state in the workers, if there is one"),
}
#: The same for an engine that has its own process.
OF_ITS_LOOP = {
    "has_work": Reliance("is wrapped, so that an idle engine recovers at once"),
    "input_queue": Reliance("wakes an idle engine"),
    "is_running": Reliance("tells of a shutdown"),
}
OF_A_REQUEST = {
    "num_in_flight_tokens": Reliance("shows that it was in a lost step, and must be zeroed"),
    "num_stale_output_tokens": Reliance("must be zeroed, since no late output will come"),
    "drop_stale_output": Reliance("likewise"),
    "num_computed_tokens": Reliance("shows that it no longer counts on the lost cache"),
    "num_output_tokens": Reliance("shows its progress"),
    "resumable": Reliance("shows that it has streaming input"),
    "prompt_token_ids": Reliance("shows that it repeats a request that killed its workers"),
    "client_index": Reliance("says where its error goes"),
}
#: By module and path.
OF_MODULES = {
    "vllm.v1.engine:EngineCoreOutput": Reliance(
        "carries a request's error", ("finish_reason", "error")
    ),
    "vllm.v1.engine:EngineCoreOutputs": Reliance("likewise", ("outputs",)),
    "vllm.v1.engine:FinishReason.ERROR": Reliance("likewise"),
    "vllm.outputs:RequestError": Reliance("likewise", ("code", "message")),
    "vllm.v1.engine:EngineCoreRequestType.WAKEUP": Reliance("wakes an idle engine"),
    "vllm.v1.request:RequestStatus.FINISHED_ERROR": Reliance("ends a request"),
    "vllm.v1.request:Request": Reliance("has the attributes above"),
    "vllm.utils.watch_dog:get_watch_dog": Reliance("must not take a restart for a hang"),
}


def named(path: str) -> Any:
    """The value of a row of `OF_MODULES`."""
    assert path in OF_MODULES
    module, _, rest = path.partition(":")
    return operator.attrgetter(rest)(importlib.import_module(module))


def misfit(engine: Any) -> str:
    """The first row that the engine does not fit, or nothing."""
    rows = OF_THE_ENGINE | (OF_ITS_LOOP if hasattr(engine, "run_busy_loop") else {}) | OF_MODULES
    for path, row in rows.items():
        try:
            value = named(path) if ":" in path else operator.attrgetter(path)(engine)
        except (AttributeError, ImportError):
            return f"it lacks {path}"
        if row.parameters and not inspect.signature(value).parameters.keys() >= {*row.parameters}:
            return f"its {path} does not take {', '.join(row.parameters)}"
    request = named("vllm.v1.request:Request")
    known = {*dir(request), *request.__init__.__code__.co_names}
    return next((f"its requests lack {name}" for name in OF_A_REQUEST if name not in known), "")
