"""vLLM on two ranks under our executor and under its own, in the environment of its test lane."""

import importlib.util
import tempfile
import time

from tests.benchmarks.measure import Row
from tests.vllm.lane.programs import FAULTY, IN_PROCESS, OURS, Raised, Sandbox

BACKENDS = (OURS, "mp")
#: For `mp`'s idle processes to stop spinning.
SETTLE = 2


def memory(program):
    return sum(each.memory_full_info().pss for each in program.family()) / 2**20


def start_llm(sandbox, backend, env=None):
    with sandbox.llm(env, distributed_executor_backend=backend) as llm:
        took = llm.started()
        llm.ask("generate()")
        return took, memory(llm)


def start_in_process(sandbox, backend):
    return start_llm(sandbox, backend, IN_PROCESS)


def start_server(sandbox, backend):
    with sandbox.serve(distributed_executor_backend=backend) as server:
        server.ready()
        return time.monotonic() - server.began, memory(server)


def starts(sandbox):
    start_llm(sandbox, OURS)  # vLLM keeps what it learns of a model's class.
    for name, start, rounds in (
        ("`LLM(...)`", start_llm, 5),
        ("`LLM(...)`, engine in the caller", start_in_process, 3),
        ("`vllm serve`", start_server, 3),
    ):
        turns = [[start(sandbox, backend) for backend in BACKENDS] for _ in range(rounds)]
        for at, (what, unit, target) in enumerate((("start", "s", 1.3), ("memory", "MiB", 1))):
            ours, peer = ([turn[side][at] for turn in turns] for side in (0, 1))
            yield Row(f"{name}: {what}", unit, ours, "mp", peer, target)


def decoding(sandbox):
    first, second = (sandbox.llm(distributed_executor_backend=each) for each in BACKENDS)
    with first, second:
        for streams, tokens in ((1, 96), (16, 48)):
            samples = {first: [], second: []}
            for _ in range(12):
                for llm, found in samples.items():
                    time.sleep(SETTLE)
                    found.append(llm.ask(f"tokens_per_second({streams}, {tokens})"))
            ours, peer = (found[1:] for found in samples.values())
            name = f"vLLM decoding {streams} at a time"
            yield Row(name, "tokens/s", ours, "mp", peer, 0.98, higher=True)


def named_after(sandbox, fault, words):
    """Seconds from the fault until vLLM's log names the rank."""
    in_step = fault.startswith("execute_model")
    with sandbox.llm({} if in_step else {"FAULT": fault}, worker_cls=FAULTY) as llm:
        if in_step:
            llm.ask("generate(2)")
            llm.ask(f"llm.collective_rpc('arm', args=({fault!r},))")
            try:
                llm.ask("generate()")
            except Raised as error:
                assert error.ranks == [1]
                return error.at - sandbox.fault_time()
        llm.logged(words)
        took = time.time() - sandbox.fault_time()
        llm.process.kill()
        return took


def faults(sandbox):
    for name, fault, words, limit in (
        ("exception in `init_device`, to the log", "init_device:raise", "rank 1 on ", 1),
        ("hang in `load_model`, to the log", "load_model:hang", "waiting for rank 1:", None),
        ("exception in a step, to `LLM`'s error", "execute_model:raise", "", 1),
        ("SIGKILL in a step, to `LLM`'s error", "execute_model:kill", "", 1),
        ("skipped step, to `LLM`'s error", "execute_model:skip", "", 6),
    ):
        samples = [named_after(sandbox, fault, words) for _ in range(3)]
        yield Row(f"Rank 1 named: {name}", "s", samples, limit=limit)


def run():
    if importlib.util.find_spec("vllm") is None:
        return []
    with tempfile.TemporaryDirectory() as cache, Sandbox(cache) as sandbox:
        return [*starts(sandbox), *decoding(sandbox), *faults(sandbox)]
