"""Slurm's two commands are stood in for. Ray and the service are real."""

import subprocess

import pytest

from ..service.harness import Process
from .conftest import DEPLOY, NODE, PATH, RAY_OPTIONS, client, tool, total, wait_for_probe

SCRIPT = DEPLOY / "slurm.sh"
SRUN = 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@" ' + RAY_OPTIONS


@pytest.fixture
def job(tmp_path):
    def job(srun=SRUN):
        for name, body in {"srun": srun, "scontrol": f"echo {NODE}; echo {NODE}"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        variables = ["SLURM_JOB_ID=1234567", "SLURM_JOB_NODELIST=n[1-2]", "SLURM_CPUS_PER_TASK=1"]
        return [*variables, f"PATH={tmp_path}:{PATH}", SCRIPT]

    return job


def test_shellcheck_finds_nothing():
    done = subprocess.run([tool("shellcheck"), SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_job_serves_from_two_nodes_and_drains_on_slurms_signal(box, job):
    with Process([*box, *job(), "serve", DEPLOY / "service.toml"]) as batch, client(8470) as http:
        wait_for_probe(batch, http, "/readyz")
        assert total(http) == {"results": [6, 6]}
        batch.family()[0].terminate()
        assert batch.exit_status() == 0
        batch.line_with("stopped")


def test_a_step_that_fails_ends_the_job_at_once(box, job):
    with Process([*box, *job(srun="exit 1"), "check"]) as batch:
        assert batch.exit_status() == 1
    assert f"Ray's head at {NODE}:24567 did not come up" in batch.output
