"""`python -m tests.vllm.lane.drive FD OPTIONS`: builds an `LLM`, then evaluates lines from FD."""

import json
import os
import socket
import sys
import time
import traceback

from tests.vllm.lane import POISON

PROMPTS = ["Hello, my name is", "The capital of France is", "1, 2, 3, 4, 5,"]
#: Longer than a block of the cache, which has 128 tokens on CPUs.
LONG_PROMPT = " ".join(f"Step {n} is followed by step {n + 1}." for n in range(20))
llm = None


class Extension:
    """For `worker_extension_cls`: ranks find it only if they have imported this script."""

    def script_arguments(self):
        return len(sys.argv)


def register_model():
    """As a script does that has no plugin."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.gpt2 import GPT2LMHeadModel

    class OwnModel(GPT2LMHeadModel):
        pass

    ModelRegistry.register_model("GPT2LMHeadModel", OwnModel)


def generate(tokens=24, prompts=PROMPTS):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return [each.outputs[0].token_ids for each in llm.generate(prompts, greedy, use_tqdm=False)]


#: By request: its prompt's index, and the tokens that `keep_busy` has been given for it.
served = {}


def keep_busy(steps):
    """Steady traffic: a new request follows each that ends, and they end at different steps."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    for _ in range(steps):
        while engine.get_num_unfinished_requests() < 4:
            name, at = str(len(served)), len(served) % len(PROMPTS)
            greedy = SamplingParams(temperature=0, max_tokens=24 - 5 * at, ignore_eos=True)
            served[name] = at, []
            engine.add_request(name, PROMPTS[at], greedy)
        for output in engine.step():
            served[output.request_id][1][:] = output.outputs[0].token_ids


def varied(tokens=20):
    """Requests with each kind of state that new workers must pick up in the middle."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    length = {"max_tokens": tokens, "ignore_eos": True}
    dates = StructuredOutputsParams(regex=r"(\d{4}-\d\d-\d\d, ){40}")
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    requests = [
        (PROMPTS[0], SamplingParams(temperature=0, **length)),
        (LONG_PROMPT, SamplingParams(temperature=0, **length)),
        (LONG_PROMPT, SamplingParams(temperature=1, seed=7, **length)),
        (PROMPTS[1], SamplingParams(temperature=0.8, seed=8, **penalties, **length)),
        (PROMPTS[2], SamplingParams(temperature=0, structured_outputs=dates, max_tokens=tokens)),
    ]
    prompts, settings = map(list, zip(*requests, strict=True))
    return [each.outputs[0].token_ids for each in llm.generate(prompts, settings, use_tqdm=False)]


def with_poison():
    """The tokens and the reason for the end of each request. The second has the poison."""
    from vllm import SamplingParams

    prompts = [PROMPTS[0], {"prompt_token_ids": [464, POISON, 318]}, *PROMPTS[1:]]
    greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    answers = (each.outputs[0] for each in llm.generate(prompts, greedy, use_tqdm=False))
    return [(each.token_ids, each.finish_reason) for each in answers]


def add_adapter(id):
    from vllm.lora.request import LoRARequest

    return llm.llm_engine.add_lora(LoRARequest(f"adapter-{id}", id, f"/adapters/{id}"))


def choose(choices):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    rule = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=choices))
    return llm.generate(PROMPTS[0], rule, use_tqdm=False)[0].outputs[0].text


def tokens_per_second(streams, tokens):
    began = time.perf_counter()
    generate(tokens, [f"{number}, {number + 1}," for number in range(streams)])
    return streams * tokens / (time.perf_counter() - began)


def keep_async_scheduling():
    """vLLM turns it off on CPUs, where it gains nothing."""
    from vllm.platforms import current_platform

    adjust = current_platform.check_and_update_config

    def keep_async(config):
        adjust(config)
        config.scheduler_config.async_scheduling = True

    current_platform.check_and_update_config = keep_async


def build(options):
    global llm
    from vllm import LLM

    if options.get("async_scheduling"):
        keep_async_scheduling()
    if version := options.pop("version", None):
        sys.modules["vllm"].__version__ = version
    if options.pop("own_model", False):
        register_model()
    if options.pop("by_class", False):
        from coordinator.vllm import Executor

        options["distributed_executor_backend"] = Executor
    began = time.perf_counter()
    llm = LLM(**options)
    return time.perf_counter() - began


def drop():
    import gc

    global llm
    llm = None
    gc.collect()


def attempt(action, *args):
    try:
        return {"value": action(*args)}
    except Exception as error:
        traceback.print_exc()
        facts = {name: getattr(error, name, None) for name in ("ranks", "kind", "phase")}
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return {"error": {"type": type(error).__name__, "text": text, "at": time.time(), **facts}}


def evaluate(line):
    return eval(line)


class InActor:
    def attempt(self, name, argument):
        from tests.vllm.lane import drive

        return drive.attempt(getattr(drive, name), argument)


def in_placement_group(bundles):
    """Like `attempt`, in an actor that is in the first bundle."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    group = ray.util.placement_group(bundles)
    strategy = PlacementGroupSchedulingStrategy(group, 0)
    actor = ray.remote(InActor).options(num_cpus=0, scheduling_strategy=strategy).remote()
    return lambda action, argument: ray.get(actor.attempt.remote(action.__name__, argument))


def main(fd, options):
    os.set_inheritable(fd, False)
    run = in_placement_group(options.pop("bundles")) if "bundles" in options else attempt
    with socket.socket(fileno=fd) as sock, sock.makefile("rw") as file:
        print(json.dumps(run(build, options)), file=file, flush=True)
        while line := file.readline():
            print(json.dumps(run(evaluate, line)), file=file, flush=True)


if __name__ == "__mp_main__" and json.loads(sys.argv[2]).get("async_scheduling"):
    keep_async_scheduling()  # The engine's process checks the configuration again.

if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
