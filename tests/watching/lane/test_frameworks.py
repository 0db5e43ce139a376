"""Training frameworks that start their own ranks. `.ci/lane frameworks` installs them."""

import importlib.util
import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support import PATIENCE, wait_until
from tests.watching.launcher import our_lines

PROGRAMS = Path(__file__).with_name("programs")
PYTHON = sys.executable
#: With `--multi_gpu` accelerate starts several processes, which `cpu=True` then keeps on gloo.
ACCELERATE = "-m accelerate.commands.launch --multi_gpu --num_processes=3"
LAUNCHERS = {
    "accelerate": [PYTHON, *ACCELERATE.split()],
    "lightning": [PYTHON],
    "deepspeed": [PYTHON, "-m", "deepspeed.launcher.runner", "--num_gpus=3"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", PYTHON],
    "ray_train": [PYTHON],
}

pytestmark = [
    pytest.mark.parametrize("name", LAUNCHERS),
    pytest.mark.skipif(
        not (importlib.util.find_spec("deepspeed") and shutil.which("mpirun")),
        reason="needs training frameworks; run .ci/lane frameworks",
    ),
]


def start(sandbox, name, *wrapper, **variables):
    env = {"FOLDER": str(sandbox.folder), "PYTHONPATH": str(PROGRAMS), **variables}
    command = [*wrapper, *LAUNCHERS[name], str(PROGRAMS / f"with_{name}.py")]
    return sandbox.run(command, env, cwd=sandbox.folder)


def train(sandbox, name, **variables):
    with start(sandbox, name, **variables) as program:
        assert program.process.wait(10 * PATIENCE) == 0
        assert "coordinator:" not in program.log
    files = sorted(sandbox.folder.glob("weights*"))
    weights = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return weights


def test_a_healthy_job_has_the_same_result_and_hears_nothing(sandbox, name):
    unwatched = train(sandbox, name)
    assert len(unwatched) == 3
    assert train(sandbox, name, COORDINATOR_WATCH="kill") == unwatched
    wait_until(lambda: "coord-observer" not in [p.name() for p in sandbox.processes()], PATIENCE)


def test_a_planted_bug_is_named_with_its_line_and_ends_the_job(sandbox, name):
    report = sandbox.folder / "report.json"
    wrapper = [PYTHON, "-m", "coordinator", "watch", "--kill", "--report", str(report), "--"]
    with start(sandbox, name, *wrapper, BUG="1") as program:
        program.logged("coordinator: deadlock")
        print(f"named after {time.time() - float((sandbox.folder / 'struck').read_text()):.1f} s")
        assert program.process.wait(2 * PATIENCE) != 0
        found = json.loads(report.read_text())
        assert (found["ranks"], len(our_lines(program.log))) == ([1], 1)
        assert "# BUG" in found["text"]
