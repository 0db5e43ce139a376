"""The examples' models, each decoding one stream with the fast all-reduce and with gloo."""

import contextlib
import runpy
import time

import coordinator
from tests.benchmarks.measure import Row
from tests.examples.models import EXAMPLES, GPT2, SMOLLM2, fetch

TOKENS, ROUNDS = 32, 5


def gpt2(group):
    """Tokens per second, and the text."""
    with group.options(reply_from=0).stream("generate", "1, 2, 3, 4, 5,", TOKENS + 1) as stream:
        next(stream)  # Reading the prompt is not decoding.
        began, pieces = time.perf_counter(), list(stream)
        return len(pieces) / (time.perf_counter() - began), pieces


class _Clock:
    """A streamer for transformers, which gives it the prompt and then each token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def smollm2(group):
    def generate(ctx):
        clock, prompt = _Clock(), ctx.worker.tokenizer("The history of Paris", return_tensors="pt")
        sizes = {"min_new_tokens": TOKENS + 1, "max_new_tokens": TOKENS + 1}
        ids = ctx.worker.model.generate(**prompt, **sizes, do_sample=False, streamer=clock)
        return TOKENS / (clock.times[-1] - clock.times[1]), ids.tolist()

    return group.options(reply_from=0).call(generate)


def compare(name, example, size, mode, decode):
    shard = runpy.run_path(str(EXAMPLES / example))["Shard"]
    with contextlib.ExitStack() as stack:
        groups = []
        for each in (mode, "off"):
            env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
            spec = coordinator.GroupSpec(size, device="cpu", custom_all_reduce=each, env=env)
            groups.append(stack.enter_context(coordinator.start_blocking(spec, worker=shard)))
        turns = [[decode(group) for group in groups] for _ in range(1 + ROUNDS)]
    assert all(ours[1] == gloo[1] for ours, gloo in turns), "the greedy tokens differ"
    ours, gloo = ([speed for speed, _ in side[1:]] for side in zip(*turns, strict=True))
    return Row(name, "tokens/s", ours, "gloo", gloo, higher=True)


def run():
    fetch(GPT2, SMOLLM2)
    return [
        compare("SmolLM2-135M in transformers, 3 ranks", "sharded_model.py", 3, "always", smollm2),
        compare("GPT-2 example, 2 ranks", "gpt2_server.py", 2, "require", gpt2),
    ]
