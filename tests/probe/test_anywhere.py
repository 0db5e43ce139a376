"""The probe, the observer and the judge, around ranks that are none of ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

RUNNING = {"control", "launchers", "host", "rank", "protocol", "job"}


def test_ranks_of_mp_spawn_get_a_deadlocks_verdict_without_any_code_that_runs_ranks(tmp_path):
    command = [sys.executable, "-P", Path(__file__).with_name("spawned_job.py"), tmp_path / "store"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    begun = ["init_process_group", "all_reduce"]
    assert found["logs"] == [[*begun, last] for last in ("all_reduce", "all_reduce", "recv")]
    assert (found["kind"], found["ranks"]) == ("deadlock", [2])
    assert "rank 2 waits for message 1 from rank 0, which has sent 0" in found["summary"]
    assert any("in train: dist.recv(loss, 0)" in line for line in found["details"])
    for loaded in found["loaded"]:
        assert {"probe", "observer", "diagnosis"} <= set(loaded)
        assert RUNNING.isdisjoint(loaded)
