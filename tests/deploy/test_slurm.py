"""Slurm's two commands are stood in for. Ray and the service are real."""

import contextlib
import subprocess

import psutil
import pytest

from tests.deploy.conftest import (
    DEPLOY,
    NODE,
    PATH,
    RAY_OPTIONS,
    client,
    ray_refuses_strangers,
    tool,
    total,
    wait_for_probe,
)
from tests.service.harness import Process

SCRIPT = DEPLOY / "slurm.sh"
#: As in a job submitted with --export=NONE, a step gets the job's variables only if it asks.
SRUN = f"""
case "$*" in *--export=ALL*) ;; *) unset FLAVOUR RAY_AUTH_MODE RAY_AUTH_TOKEN ;; esac
while [ "${{1#--}}" != "$1" ]; do shift; done
exec "$@" {RAY_OPTIONS}
"""


@pytest.fixture
def job(tmp_path):
    def job(srun=SRUN):
        for name, body in {"srun": srun, "scontrol": f"echo {NODE}; echo {NODE}"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        variables = ["SLURM_JOB_ID=1234567", "SLURM_JOB_NODELIST=n[1-2]", "SLURM_CPUS_PER_TASK=1"]
        return [*variables, f"PATH={tmp_path}:{PATH}", SCRIPT]

    return job


def described(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield " ".join(process.cmdline()), process.environ(), process.name()


def test_shellcheck_finds_nothing():
    done = subprocess.run([tool("shellcheck"), SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_job_serves_from_two_nodes_and_drains_on_slurms_signal(box, job):
    command = [*box, "FLAVOUR=mint", *job(), "serve", DEPLOY / "service.toml"]
    with Process(command) as batch, client(8470) as http:
        wait_for_probe(batch, http, "/readyz")
        assert total(http) == {"results": [6, 6]}
        assert ray_refuses_strangers(box, f"{NODE}:24567")
        family = list(described(batch.family()))
        ranks = [environ for _, environ, name in family if name.startswith("coord-rank")]
        assert [environ["FLAVOUR"] for environ in ranks] == ["mint", "mint"]
        token = ranks[0]["RAY_AUTH_TOKEN"]
        assert len(token) == 64
        assert not [line for line, _, _ in family if token in line]
        assert token not in batch.output
        batch.family()[0].terminate()
        assert batch.exit_status() == 0
        batch.line_with("stopped")


def test_a_step_that_fails_ends_the_job_at_once(box, job):
    with Process([*box, *job(srun="exit 1"), "check"]) as batch:
        assert batch.exit_status() == 1
    assert f"Ray's head at {NODE}:24567 did not come up" in batch.output


@pytest.mark.parametrize("place", ["RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "HOME"])
def test_the_users_own_token_reaches_nodes_that_may_not_have_its_file(box, job, tmp_path, place):
    (file := tmp_path / ".ray" / "auth_token").parent.mkdir()
    file.write_text("mine\n")
    value = {"RAY_AUTH_TOKEN": "mine", "RAY_AUTH_TOKEN_PATH": file, "HOME": tmp_path}[place]
    srun = 'echo "step has $RAY_AUTH_MODE $RAY_AUTH_TOKEN."'  # It starts no Ray.
    with Process([*box, f"{place}={value}", *job(srun), "check"]) as batch:
        batch.line_with("step has token mine.")
