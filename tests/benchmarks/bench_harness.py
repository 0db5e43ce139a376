"""A suite of 20 tests, each on a fresh group of 4 ranks, under the plugin and under `mp.spawn`.

torch's `MultiProcessTestCase` spawns its ranks in the same way, and imports more.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import Row

_HEAD = """
import pytest
import torch
import torch.distributed as dist

def body(case):
    value = torch.tensor([case])
    dist.all_reduce(value)
    assert value.item() == 4 * case
"""
_OURS = """
@pytest.mark.ranks(4, device="cpu")
@pytest.mark.parametrize("case", range(20))
def test_sum(case):
    body(case)
"""
_SPAWN = """
def rank_main(rank, store, case):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    body(case)
    dist.destroy_process_group()

@pytest.mark.parametrize("case", range(20))
def test_sum(case, tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store", case), nprocs=4)
"""


def session(tests):
    """Seconds for the whole pytest run."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_suite.py").write_text(_HEAD + tests)
        command = [sys.executable, "-m", "pytest", "-q", "--basetemp=tmp"]
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=1200
        )
        whole = time.perf_counter() - began
        assert "20 passed" in done.stdout, done.stdout + done.stderr
        return whole


def run():
    ours = [session(_OURS) for _ in range(3)]
    # One round of the peer already starts 80 interpreters, and takes minutes.
    return [Row("pytest, 20 groups of 4 ranks", "s", ours, "mp.spawn", [session(_SPAWN)])]
