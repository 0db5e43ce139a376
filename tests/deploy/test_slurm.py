"""Slurm's two commands are stood in for. The nodes' commands are real."""

import contextlib
import subprocess

import psutil
import pytest

from coordinator.cli.job.rendezvous import read_rendezvous
from coordinator.cli.job.torchrun import translate
from tests.deploy.conftest import DEPLOY, NODE, PATH, client, tool, total, wait_for_probe
from tests.service.harness import Process

SCRIPT = DEPLOY / "slurm.sh"
#: As in a job submitted with --export=NONE, a step gets the job's variables only if it asks.
SRUN = """
case "$*" in *--export=ALL*) ;; *) unset FLAVOUR COORDINATOR_TOKEN ;; esac
while [ "${1#--}" != "$1" ]; do shift; done
SLURM_NODEID=1 "$@" & second=$!
SLURM_NODEID=0 "$@" & first=$!
wait $first; first=$?; wait $second; echo "the tasks exited with $first and $?"
"""


@pytest.fixture
def job(tmp_path):
    for name, body in {"srun": SRUN, "scontrol": f"echo {NODE}; echo {NODE}"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = ["SLURM_JOB_ID=1234567", "SLURM_JOB_NODELIST=n[1-2]", "SLURM_CPUS_PER_TASK=1"]
    return [*variables, f"PATH={tmp_path}:{PATH}", SCRIPT]


def described(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield " ".join(process.cmdline()), process.environ(), process.name()


def test_shellcheck_finds_nothing():
    done = subprocess.run([tool("shellcheck"), SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.long
def test_the_job_serves_from_two_nodes_and_drains_on_slurms_signal(box, job):
    command = [*box, "FLAVOUR=mint", *job, "serve", DEPLOY / "service.toml"]
    with Process(command) as batch, client(8470) as http:
        wait_for_probe(batch, http, "/readyz")
        assert total(http) == {"results": [6, 6]}
        family = list(described(batch.family()))
        ranks = [environ for _, environ, name in family if name.startswith("coord-rank")]
        assert sorted(environ["SLURM_NODEID"] for environ in ranks) == ["0", "1"]
        assert [environ["FLAVOUR"] for environ in ranks] == ["mint", "mint"]
        token = ranks[0]["COORDINATOR_TOKEN"]
        assert len(token) == 64
        assert not [line for line, _, _ in family if token in line]
        assert token not in batch.output
        for task in batch.family()[0].children():
            task.terminate()
        batch.line_with("the tasks exited with 0 and 0")


def test_the_job_gives_run_the_options_with_which_its_nodes_meet(job, tmp_path):
    """The pods' test runs the example script on two real nodes."""
    (tmp_path / "coordinator").write_text('#!/bin/sh\necho "$*"\n')
    (tmp_path / "coordinator").chmod(0o755)
    with Process(["env", *job, "run", "-n", 4, "train.py"]) as batch:
        batch.line_with("the tasks exited with 0 and 0")
    ours = {"--nnodes": True, "-n": True}
    for number, line in enumerate(sorted(batch.lines[:2])):
        command, *words = line.split()
        rest, options = translate(words, ours)
        assert [command, *rest] == ["run", "--nnodes", "2", "-n", "4", "train.py"]
        meeting = read_rendezvous(options, (2, 2), options.take("--rdzv-id"), None)
        assert (str(meeting.address), meeting.job_id) == (f"{NODE}:24567", "1234567")
        assert (meeting.node_rank, options.unused()) == (number, [])
