"""The same fault, with plain Ray and under the coordinator."""

import contextlib
import re
import signal
import subprocess
from pathlib import Path

import pytest
import ray
import torch

from tests.launchers.ray.support import program
from tests.support import wait_until

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


def test_plain_ray_is_still_blocked_seconds_after_its_worker_raised(ray_cluster):
    def worker_has_left_join():
        with contextlib.suppress(ValueError):
            worker = ray.get_actor("rank-1", namespace="deadlock")
            return ray.get(
                worker.__ray_call__.remote(lambda self: hasattr(self, "rank")), timeout=60
            )

    env = {"RAY_ADDRESS": ray_cluster.address, "PYTHONFAULTHANDLER": "1"}
    with program(EXAMPLES / "deadlock_plain_ray.py", env=env) as driver:
        assert "enters init_process_group" in driver.stdout.readline()
        wait_until(worker_has_left_join)
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(3)
        driver.send_signal(signal.SIGABRT)
        assert "in init_process_group" in driver.communicate(timeout=30)[1]


def test_the_same_fault_under_the_coordinator_gives_the_workers_own_exception(ray_cluster):
    with pytest.raises((AttributeError, RuntimeError)) as expected:  # By torch's build.
        torch.cuda.set_device(99)
    env = {"RAY_ADDRESS": ray_cluster.address}
    with program(EXAMPLES / "deadlock_supervised.py", env=env) as driver:
        output, errors = driver.communicate(timeout=120)
    assert driver.returncode == 0, errors
    assert "ranks: (1,)" in output
    assert f"cause: {expected.type.__name__}(" in output


def test_the_programs_in_the_manual_run(ray_cluster, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda: None)  # This process is connected already.
    printed = []
    for block in re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "ray.md").read_text(), re.S):
        names = {"__name__": "__main__", "print": lambda *values: printed.append(values)}
        exec(block, names)
        for engine in names.get("engines", ()):
            ray.kill(engine)
    assert printed == [([0, 1],), (2.0, [2.0]), (["engine", "engine"],)]
