"""vLLM with its own executor, under the watch."""

import contextlib
import json
import subprocess
import sys
import time

import pytest

from tests.support import PATIENCE, wait_until
from tests.vllm.lane.programs import ENGINE, FAULTY
from tests.watching.launcher import our_lines

WATCHED = {"COORDINATOR_WATCH": "kill", "VLLM_SERVER_DEV_MODE": "1"}
STOCK = {"distributed_executor_backend": "mp", "worker_cls": FAULTY}


def inspect(program):
    command = [sys.executable, "-m", "coordinator", "inspect", "--json", str(program.process.pid)]
    return json.loads(subprocess.check_output(command, timeout=PATIENCE))


def complete(server, **options):
    request = {"model": ENGINE["model"], "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    return server.http.post("/v1/completions", json=request, **options).json()["choices"][0]["text"]


@pytest.mark.parametrize(
    "shape", [{}, {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}], ids=["tp", "pp"]
)
def test_it_gives_the_same_tokens_and_hears_nothing_also_while_idle(sandbox, expected, shape):
    with sandbox.llm(WATCHED, distributed_executor_backend="mp", **shape) as llm:
        assert llm.ask("generate()") == expected
        began = inspect(llm)["call"]["seconds"]
        wait_until(lambda: inspect(llm)["call"]["seconds"] > began + 15, PATIENCE, pause=1)
    assert our_lines(llm.log) == []


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rank_that_hangs_in_a_step_is_named_with_its_line(sandbox, nodes):
    import httpx

    shape = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": 29600} if nodes > 1 else {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [segment.unlink() for segment in sandbox.new_segments()])
        programs = [server := stack.enter_context(sandbox.serve(WATCHED, **STOCK, **shape))]
        if nodes > 1:  # Another name for the store gives it an observer of its own.
            shape |= {"master_addr": "127.0.0.2", "node_rank": 1, "headless": True}
            programs.append(stack.enter_context(sandbox.serve(WATCHED, **STOCK, **shape)))

        def said():
            return our_lines("\n".join(program.log for program in programs))

        assert complete(server.ready())
        assert said() == []
        server.http.post("/collective_rpc", json={"method": "arm", "args": ["execute_model:hang"]})
        with pytest.raises(httpx.TimeoutException):
            complete(server, timeout=1)
        (line,) = wait_until(said, PATIENCE)
        print(f"named after {time.time() - sandbox.fault_time():.1f} s")
        assert "waiting for rank 1: rank 1 is in _strike (workers.py:" in line
        assert "rank 0 waits in " in line
        for process in sandbox.processes():  # A server with a hung worker does not end by itself.
            process.kill()
