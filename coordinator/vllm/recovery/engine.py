"""vLLM's engine core, as recovery sees it. `engine_table.py` lists what this relies on."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from .engine_table import misfit, named

#: By the index of each front end, and whether the model ran.
StepResult = tuple[dict[int, Any] | None, bool]


def why_unsafe(engine: Any) -> str:
    """Why nothing shows that new workers could go on with this engine's requests, if so."""
    config = engine.vllm_config
    if unfit := misfit(engine):
        return f"this vLLM's engine is not as expected: {unfit}"
    images = config.model_config.multimodal_config
    features = {
        "a KV connector": config.kv_transfer_config,
        "an encoder cache connector": config.ec_transfer_config,
        "returning routed experts": engine.scheduler.aux_output_connector,
        "data-parallel experts": config.parallel_config.data_parallel_size > 1,
        "a multimodal cache in shared memory": images and images.mm_processor_cache_type == "shm",
        "a pooling model": config.model_config.runner_type == "pooling",
        "a scheduler of your own": not type(engine.scheduler).__module__.startswith("vllm."),
    }
    used = next((name for name, value in features.items() if value), None)
    return f"with {used}, the engine or its peers may count on state in the workers" if used else ""


class EngineCore:
    """All of it is for the engine's thread, but `wake`."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._has_loop = hasattr(engine, "run_busy_loop")
        self._usual_most = self._scheduler.max_num_active_reqs

    def intercept(
        self,
        step: Callable[[Callable[[], StepResult]], StepResult],
        needs_a_step: Callable[[], bool],
    ) -> None:
        """`step` is given the engine's own step to run."""
        engine, own_step = self._engine, self._engine.step_fn
        engine.step_fn = lambda: step(own_step)
        if self._has_loop:
            has_work = engine.has_work
            engine.has_work = lambda: has_work() or needs_a_step()

    def wake(self) -> None:
        if self._has_loop:
            wakeup = named("vllm.v1.engine:EngineCoreRequestType.WAKEUP")
            self._engine.input_queue.put_nowait((wakeup, None))

    def waiting(self) -> contextlib.AbstractContextManager[Any]:
        """Around a long wait of the engine's thread."""
        watch_dog = named("vllm.utils.watch_dog:get_watch_dog")()
        # It is off already while the engine is idle, or while a rank's loader has turned it off.
        return (
            watch_dog.disable() if getattr(watch_dog, "active", False) else contextlib.nullcontext()
        )

    @property
    def is_stopping(self) -> bool:
        return self._has_loop and not self._engine.is_running()

    def obstacle(self) -> str:
        """Why new workers could not go on from where the engine is now, if they could not."""
        if self._engine.model_executor.is_sleeping:
            return (
                "the workers were asleep, and new ones would claim the memory that they had freed"
            )
        if any(each.resumable for each in self._scheduler.requests.values()):
            return "a request with streaming input is open, and vLLM can't compute one anew"
        return ""

    def under_way(self) -> dict[str, int]:
        """The tokens so far of each request that is in an unfinished step."""
        requests = self._scheduler.requests.items()
        return {id: each.num_output_tokens for id, each in requests if each.num_in_flight_tokens}

    def tokens_of(self, ids: Collection[str]) -> dict[str, int]:
        requests = self._scheduler.requests
        return {id: requests[id].num_output_tokens for id in ids if id in requests}

    def prompt_of(self, id: str) -> int:
        """A hash of it."""
        return hash(tuple(self._scheduler.requests[id].prompt_token_ids or ()))

    @property
    def running(self) -> list[str]:
        return [each.request_id for each in self._scheduler.running]

    def admit(self, most: int | None) -> None:
        self._scheduler.max_num_active_reqs = min(most or self._usual_most, self._usual_most)

    def forget_the_workers(self) -> str:
        """Has every request computed anew. Returns why that could not be done, or nothing."""
        engine, scheduler = self._engine, self._scheduler
        if engine.batch_queue:
            engine.batch_queue.clear()
        engine.deferred_step = scheduler._idle_step = None
        scheduler.processed_step_seq = scheduler.sched_step_seq
        admitted = list(scheduler.running)
        # Preempting is not enough: the prefix cache would still point at the lost blocks.
        try:
            is_reset = scheduler.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError:
            is_reset = False
        # A pause that waits for the running requests would not wait for preempted ones.
        scheduler.waiting.remove_requests(admitted)
        for request in admitted:
            scheduler.kv_holding_waiting.add_request(request)
        scheduler.reset_encoder_cache()  # The engine's own would also call the workers.
        for request in scheduler.requests.values():
            request.num_in_flight_tokens = request.num_stale_output_tokens = 0
            request.drop_stale_output = False
            is_reset &= not request.num_computed_tokens
        return "" if is_reset else "a request that can't be preempted holds part of the lost cache"

    def fail_request(self, id: str, message: str) -> tuple[int, Any]:
        """Ends it. Returns the index of its front end, and the outputs to send there."""
        ended = named("vllm.v1.request:RequestStatus.FINISHED_ERROR")
        (request,) = self._scheduler.finish_requests(id, ended)
        error = named("vllm.outputs:RequestError")(code="worker_failure", message=message)
        reason = named("vllm.v1.engine:FinishReason.ERROR")
        output = named("vllm.v1.engine:EngineCoreOutput")(id, [], finish_reason=reason, error=error)
        return request.client_index, named("vllm.v1.engine:EngineCoreOutputs")(outputs=[output])
