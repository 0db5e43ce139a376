"""`vllm serve`, with the one flag."""

import json
import re

import psutil
import pytest

from tests.service.harness import coordinator
from tests.support import PATIENCE, wait_until
from tests.vllm.lane.programs import ENGINE, FAULTY

REQUEST = {"model": ENGINE["model"], "prompt": "Hello, my name is", "temperature": 0}
DEVELOPMENT = {"VLLM_SERVER_DEV_MODE": "1"}


def complete(server, **more):
    reply = server.http.post("/v1/completions", json={**REQUEST, "return_token_ids": True, **more})
    return reply.raise_for_status().json()["choices"][0]


def rpc(server, method, *args, **more):
    return server.http.post("/collective_rpc", json={"method": method, "args": args, **more})


@pytest.mark.parametrize(
    "sizes", [{}, {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}], ids=["tp", "pp"]
)
def test_it_answers_streams_and_stops_cleanly(sandbox, expected, sizes):
    with sandbox.serve(**sizes) as server:
        whole = complete(server.ready())
        assert whole["token_ids"] == expected[0][:16]
        with server.http.stream(
            "POST", "/v1/completions", json=REQUEST | {"stream": True}
        ) as reply:
            *chunks, end = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        assert "".join(json.loads(each)["choices"][0]["text"] for each in chunks) == whole["text"]
        assert len(chunks) > 1
        assert end == "[DONE]"
        assert "coord-template" in {process.name() for process in server.family()}
    assert server.process.returncode == 0


def test_ps_and_inspect_find_it_by_the_servers_pid(sandbox, expected):
    with sandbox.serve() as server:
        complete(server.ready())
        rows = json.loads(coordinator("ps", "--json").stdout)
        assert sum(f"owner {server.process.pid}:" in row["command"] for row in rows) == 1
        found = json.loads(coordinator("inspect", server.process.pid, "--json").stdout)
        assert (found["size"], found["state"]) == (2, "ready")
        assert all(rank["memory"] for rank in found["ranks"])
        assert complete(server)["token_ids"] == expected[0][:16]


def test_a_bad_rpc_gets_an_error_and_the_engine_serves_on_until_a_rank_dies(sandbox, expected):
    with sandbox.serve(DEVELOPMENT, worker_cls=FAULTY) as server:
        server.ready()
        for method, args, more in [
            ("no_such_method", (), {}),
            ("two\nlines\x1b[2J", (), {}),
            ("", (), {}),
            (7, (), {}),
            ("facts", ("too", "many"), {}),
            ("execute_model", ("no schedule",), {}),
            ("fail_on", (1,), {}),
            ("facts", (), {"timeout": "soon"}),
            ("nap", ("2",), {"timeout": 0.1}),
        ]:
            assert rpc(server, method, *args, **more).status_code >= 400, method
            assert complete(server)["token_ids"] == expected[0][:16], method
        psutil.Process(rpc(server, "facts").json()["results"][1]["pid"]).kill()
        assert "rank 1 on " in server.logged("was killed by SIGKILL while idle")
        wait_until(lambda: not server.healthy(), PATIENCE)


@pytest.mark.parametrize("moment", ["serving", "loading"])
def test_nothing_outlives_a_killed_api_server(sandbox, moment):
    env = {"FAULT": "load_model:hang"} if moment == "loading" else {}
    with sandbox.serve(env, worker_cls=FAULTY) as server:
        server.logged("waiting for rank 1:") if env else server.ready()
        server.process.kill()
        sandbox.check_nothing_is_left()
    assert f"its owner, process {server.process.pid}, has ended" in server.log


def test_nothing_outlives_a_killed_engine(sandbox):
    with sandbox.llm() as llm:
        llm.started()
        (engine,) = (each for each in llm.family() if each.name() == "VLLM::EngineCore")
        engine.kill()

        def ours():
            return [p for p in sandbox.processes() if p.name().startswith(("coord", "VLLM::W"))]

        wait_until(lambda: not ours(), PATIENCE)


def test_two_data_parallel_engines_each_have_a_group_and_devices_of_their_own(sandbox, expected):
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # Or each engine would need a NUMA node.
    sizes = {"data_parallel_size": 2, "api_server_count": 1}
    with sandbox.serve(env, worker_cls="tests.vllm.lane.workers.SaysLocalRank", **sizes) as server:
        assert complete(server.ready())["token_ids"] == expected[0][:16]
        assert sum(process.name() == "coord-agent" for process in server.family()) == 2
    found = sorted(re.findall(r"engine (\d) has LOCAL_RANK=(\d)", server.log))
    assert found == [("0", "0"), ("0", "1"), ("1", "2"), ("1", "3")]


def test_ranks_are_spawned_if_the_user_asks_vllm_to_spawn(sandbox, expected):
    with sandbox.serve({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}) as server:
        assert complete(server.ready())["token_ids"] == expected[0][:16]
        assert "coord-template" not in {process.name() for process in server.family()}
