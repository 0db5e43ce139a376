"""The example server's model, decoding one stream with the custom all-reduce and with gloo."""

import contextlib
import runpy
import time

import coordinator
from tests.benchmarks.measure import Row
from tests.examples.models import EXAMPLES, GPT2, fetch

TOKENS, ROUNDS = 32, 5


def tokens_per_second(group):
    with group.options(reply_from=0).stream("generate", "1, 2, 3, 4, 5,", TOKENS + 1) as stream:
        next(stream)  # Reading the prompt is not decoding.
        began = time.perf_counter()
        return sum(1 for _ in stream) / (time.perf_counter() - began)


def run():
    fetch(GPT2)
    shard = runpy.run_path(str(EXAMPLES / "gpt2_server.py"))["Shard"]
    samples = {"require": [], "off": []}
    with contextlib.ExitStack() as stack:
        groups = {}
        for mode in samples:
            env = {"HF_HUB_OFFLINE": "1"}
            spec = coordinator.GroupSpec(2, device="cpu", custom_all_reduce=mode, env=env)
            groups[mode] = stack.enter_context(coordinator.start_blocking(spec, worker=shard))
            tokens_per_second(groups[mode])
        for _ in range(ROUNDS):
            for mode, group in groups.items():
                samples[mode].append(tokens_per_second(group))
    name = "GPT-2 example, 2 ranks, one stream"
    return [Row(name, "tokens/s", samples["require"], "gloo", samples["off"], higher=True)]
