"""`vllm serve` outlives its ranks: what its clients and its operator see."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tests.service.harness import coordinator
from tests.support import PATIENCE, wait_until
from tests.vllm.lane.drive import LONG_PROMPT, PROMPTS
from tests.vllm.lane.programs import PLANNED, START_LIMIT, Raised, configured


def restarts(server):
    counts = server.metrics().items()
    return {name.split('"')[3]: n for name, n in counts if n and name.startswith("restarts_total")}


def through_a_death(server, rank, tokens=40):
    stream = server.stream(LONG_PROMPT, tokens)
    begun = [next(stream) for _ in range(3)]
    rank.kill()
    assert server.healthy()
    return [*begun, *stream]


def test_a_standby_takes_over_an_open_stream_and_the_operator_sees_it(sandbox):
    with sandbox.serve(**configured(standby=1)) as server:
        undisturbed = list(server.ready().stream(LONG_PROMPT, 40))
        server.wait_for_its_standby()
        idle = coordinator("inspect", server.process.pid).stdout
        assert "standby" not in idle.splitlines()[0]
        assert "idle" in idle
        first = server.ranks()
        assert through_a_death(server, first[1]) == undisturbed
        assert "A standby takes over" in server.log
        wait_until(lambda: restarts(server) == {"exit": 1})
        metrics = server.metrics()
        assert metrics['paused_seconds_total{engine="0"}'] > 0
        assert 'rank_wait_seconds_total{engine="0",rank="1"}' in metrics

        server.wait_for_its_standby()
        serving = server.ranks()
        assert set(first).isdisjoint(serving)
        workers = (each for each in server.family() if each.name().startswith("VLLM::Worker"))
        spare = [each for each in workers if each not in serving]
        assert len(spare) == 2
        spare[0].kill()
        assert "WARNING" in server.logged("A standby has failed")
        assert list(server.stream(LONG_PROMPT, 40)) == undisturbed
        assert server.ranks() == serving
        assert through_a_death(server, serving[0]) == undisturbed  # Most likely with none ready.
        assert json.loads(coordinator("inspect", server.process.pid, "--json").stdout)["size"] == 2
    assert server.process.returncode == 0


def test_health_fails_on_a_hang_and_the_status_is_1_once_it_gives_up(sandbox):
    settings = configured(unhealthy_after=10, max_restarts=1)
    with ThreadPoolExecutor(1) as pool, sandbox.serve(worker_cls=PLANNED, **settings) as server:
        undisturbed = list(server.ready().stream(PROMPTS[0], 8))
        ranks = server.ranks()
        sandbox.plan("execute_model:hang", after=2)
        answer = pool.submit(list, server.stream(PROMPTS[0], 8))
        server.logged("no progress in call 'execute_model'")
        assert server.healthy()
        wait_until(lambda: not server.healthy(), PATIENCE, pause=0.2)
        assert """config '{"coordinator": {"timeouts": {"stall": """ in server.logged(
            "Health fails"
        )
        ranks[1].kill()
        assert answer.result(START_LIMIT) == undisturbed
        wait_until(server.healthy)

        sandbox.plan("execute_model:raise", after=2)
        with pytest.raises(Raised):
            list(server.stream(PROMPTS[0], 8))
        assert server.process.wait(PATIENCE) == 1
    assert "ValueError: a planted fault" in server.logged("The ranks are not started again")


def test_a_pause_that_comes_during_a_restart_waits_for_the_open_streams(sandbox):
    with ThreadPoolExecutor(1) as pool, sandbox.serve({"VLLM_SERVER_DEV_MODE": "1"}) as server:
        undisturbed = list(server.ready().stream(LONG_PROMPT, 40))
        for is_paused_first in (False, True):
            rank, stream = server.ranks()[1], server.stream(LONG_PROMPT, 40)
            tokens = [next(stream)]
            pause = partial(pool.submit, server.http.post, "/pause", params={"mode": "wait"})
            if is_paused_first:
                pausing = pause()
                tokens += [next(stream) for _ in range(10)]
            rank.kill()
            if not is_paused_first:
                server.logged("Starting new ranks")
                pausing = pause()
            assert [*tokens, *stream] == undisturbed
            pausing.result(PATIENCE).raise_for_status()
            server.http.post("/resume").raise_for_status()
        assert restarts(server) == {"exit": 2}


class Traffic:
    """Clients that each repeat one request, and compare every answer with the undisturbed one."""

    REQUESTS = (
        (PROMPTS[0], 24, {}),
        (LONG_PROMPT, 17, {}),
        (LONG_PROMPT, 13, {"temperature": 1, "seed": 7}),
        (PROMPTS[1], 9, {"structured_outputs": {"regex": r"(\d{4}-\d\d, ){40}"}}),
    )

    def __init__(self, server):
        self._server, self.done, self.answers, self.tokens = server, threading.Event(), 0, 0
        self._right = [list(server.stream(*each[:2], **each[2])) for each in self.REQUESTS]

    def client(self, at):
        prompt, tokens, more = self.REQUESTS[at]
        while not self.done.is_set():
            answer = []
            for token in self._server.stream(prompt, tokens, **more):
                answer.append(token)
                self.tokens += 1
            assert answer == self._right[at]
            self.answers += 1


def held_by(server):
    """The MiB, descriptors and threads of the lasting processes, and the number of all."""
    lasting = [each for each in server.family() if each.create_time() < server.ready_at]
    lasting = [each for each in lasting if not each.name().startswith(("VLLM::W", "coord-store"))]
    memory = sum(each.memory_info().rss for each in lasting) >> 20
    counts = (
        sum(map(count, lasting)) for count in (psutil.Process.num_fds, psutil.Process.num_threads)
    )
    return memory, *counts, len(server.family())


@pytest.mark.parametrize("faults", [12, pytest.param(100, marks=pytest.mark.long)])
def test_a_soak_gives_no_wrong_token_and_no_error_and_leaks_nothing(sandbox, faults):
    chance, held = random.Random(faults), []
    kinds = [
        "execute_model:kill",
        "sample_tokens:kill",
        "execute_model:raise",
        "execute_model:skip",
    ]
    settings = configured(max_restarts=1000) | {"async_scheduling": True}
    with sandbox.serve(worker_cls=PLANNED, **settings) as server, ThreadPoolExecutor(4) as pool:
        traffic = Traffic(server.ready())
        clients = [pool.submit(traffic.client, at) for at in range(4)]

        def serves(tokens):
            enough = traffic.tokens + tokens
            wait_until(lambda: traffic.tokens >= enough or any(c.done() for c in clients), PATIENCE)
            assert [each.exception() for each in clients if each.done()] == []

        try:
            for number in range(1, faults + 1):
                if chance.random() < 0.5:
                    workers = (p for p in server.family() if p.name().startswith("VLLM::Worker"))
                    chance.choice(list(workers)).kill()
                else:
                    sandbox.plan(chance.choice(kinds), chance.randrange(2))
                wait_until(lambda n=number: server.log.count("The engine goes on") == n, PATIENCE)
                serves(chance.randrange(16, 40))
                held.append(held_by(server))
        finally:
            traffic.done.set()
        assert [each.exception() for each in clients] == [None] * 4
        assert sum(restarts(server).values()) == faults
    early, late = (list(map(min, zip(*part, strict=True))) for part in (held[3:8], held[-4:]))
    print(f"{traffic.answers} answers; MiB, descriptors, threads, processes: {early} to {late}")
    assert late[0] < early[0] + 40
    assert all(after <= before + 2 for before, after in zip(early[1:], late[1:], strict=True))
