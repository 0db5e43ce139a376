"""vLLM on two ranks under our executor and under its own, in the environment of its test lane."""

import importlib.util
import tempfile
import time

import pytest

from tests.benchmarks.measure import Row
from tests.vllm.lane.programs import FAULTY, OURS, Raised, Sandbox, configured

BACKENDS = (OURS, "mp")
#: For `mp`'s idle processes to stop spinning.
SETTLE = 2


def memory(program):
    return sum(each.memory_full_info().pss for each in program.family()) / 2**20


def start_llm(sandbox, backend):
    with sandbox.llm(distributed_executor_backend=backend) as llm:
        took = llm.started()
        llm.ask("generate()")
        return took, memory(llm)


def start_server(sandbox, backend):
    with sandbox.serve(distributed_executor_backend=backend) as server:
        server.ready()
        return time.monotonic() - server.began, memory(server)


def starts(sandbox):
    start_llm(sandbox, OURS)  # vLLM keeps what it learns of a model's class.
    for name, start in (("`LLM(...)`", start_llm), ("`vllm serve`", start_server)):
        turns = [[start(sandbox, backend) for backend in BACKENDS] for _ in range(3)]
        for at, (what, unit) in enumerate((("start", "s"), ("memory", "MiB"))):
            ours, peer = ([turn[side][at] for turn in turns] for side in (0, 1))
            yield Row(f"{name}: {what}", unit, ours, "mp", peer)


def decoding(sandbox):
    first, second = (sandbox.llm(distributed_executor_backend=each) for each in BACKENDS)
    with first, second:
        for streams, tokens in ((1, 96), (16, 48)):
            samples = {first: [], second: []}
            for _ in range(8):
                for llm, found in samples.items():
                    time.sleep(SETTLE)
                    found.append(llm.ask(f"tokens_per_second({streams}, {tokens})"))
            ours, peer = (found[1:] for found in samples.values())
            name = f"vLLM decoding {streams} at a time"
            yield Row(name, "tokens/s", ours, "mp", peer, higher=True)


def named_after(sandbox, kind):
    """Seconds from a fault in a step until `LLM` raises an error that names the rank."""
    with sandbox.llm(worker_cls=FAULTY, **configured(max_restarts=0)) as llm:
        llm.ask("generate(2)")
        llm.ask(f"llm.collective_rpc('arm', args=('execute_model:{kind}',))")
        with pytest.raises(Raised) as caught:
            llm.ask("generate()")
        assert caught.value.ranks == [1]
        return caught.value.at - sandbox.fault_time()


def faults(sandbox):
    for name, kind in (("killed", "kill"), ("skipping", "skip")):
        yield Row(f"A {name} rank named", "s", [named_after(sandbox, kind) for _ in range(2)])


def run():
    if importlib.util.find_spec("vllm") is None:
        return []
    with tempfile.TemporaryDirectory() as cache, Sandbox(cache) as sandbox:
        return [*starts(sandbox), *decoding(sandbox), *faults(sandbox)]
