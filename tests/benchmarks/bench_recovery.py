"""From the SIGKILL of a rank of `vllm serve` to a client's next token. It needs vLLM's lane."""

import importlib.util
import itertools
import tempfile
import time

from tests.benchmarks.bench_vllm import memory
from tests.benchmarks.measure import Row
from tests.support import PATIENCE
from tests.vllm.lane.drive import PROMPTS
from tests.vllm.lane.programs import Sandbox, configured

TURNS, TOKENS = 3, 40


def pause(server, undisturbed):
    """A token may be on its way at the kill, so this is until the end of the longest gap."""
    rank, stream = server.ranks()[1], server.stream(PROMPTS[0], TOKENS)
    tokens = [next(stream) for _ in range(10)]
    times = [time.perf_counter()]
    rank.kill()
    for token in stream:
        tokens.append(token)
        times.append(time.perf_counter())
    assert tokens == undisturbed
    return max(itertools.pairwise(times), key=lambda gap: gap[1] - gap[0])[1] - times[0]


def whole_restart(sandbox, server):
    """As a service manager would, without a delay. Returns the seconds, and the new server."""
    rank, began = server.ranks()[1], time.perf_counter()
    with server:
        rank.kill()
        server.process.wait(PATIENCE)
    server = sandbox.serve(**configured(max_restarts=0)).ready()
    list(server.stream(PROMPTS[0], 1))
    return time.perf_counter() - began, server


def run():
    if importlib.util.find_spec("vllm") is None:
        return []
    with tempfile.TemporaryDirectory() as cache, Sandbox(cache) as sandbox:
        whole = sandbox.serve(**configured(max_restarts=0))
        plain = sandbox.serve(**configured(max_restarts=TURNS))
        spare = sandbox.serve(**configured(max_restarts=TURNS, standby=1))
        answers = [list(each.ready().stream(PROMPTS[0], TOKENS)) for each in (whole, plain, spare)]
        turns, cost = [], []
        with plain, spare:
            for _ in range(TURNS):
                spare.wait_for_its_standby()
                cost.append(memory(spare) - memory(plain))
                pauses = [pause(server, answers[0]) for server in (plain, spare)]
                spare.wait_for_its_standby()
                seconds, whole = whole_restart(sandbox, whole)
                turns.append((*pauses, seconds))
        with whole:
            default, standby, peer = map(list, zip(*turns, strict=True))
    return [
        Row("vLLM: SIGKILL to next token", "s", default, "a new server", peer),
        Row("vLLM: the same, with a standby", "s", standby, "a new server", peer),
        Row("That standby's memory", "MiB", cost),
    ]
