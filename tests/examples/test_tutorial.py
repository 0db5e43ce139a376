"""Follows the tutorial and the Slurm page's script, and holds their output against the real one."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.deploy.conftest import PATH
from tests.service.harness import COMMAND, PATIENCE, Process
from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def comparable(text, host="node-a"):
    """Its lines, less what differs from run to run and between versions of torch."""
    text = re.sub(r"\S*/train.py", "/app/train.py", text).replace(f" on {host}", " on node-a")
    text = re.sub(
        r" \[[\d-]+ [\d:]+ [+-]\d+\]|, [\d.]+ s of CPU, \d+ MiB|(?<=c10d.py):\d+", "", text
    )
    return text.splitlines()


def test_the_tutorials_commands_print_what_it_shows(ray_network, tmp_path):
    if ray_network.why_not:  # torchrun's store listens on every interface.
        pytest.skip(ray_network.why_not)
    copy, watch, run, run_on_four = blocks("docs/tutorial.md", "sh")
    report, finished, failure = blocks("docs/tutorial.md", "text")
    (tmp_path / "docs").symlink_to(ROOT / "docs")

    def check(command, status, shown=""):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        place = {"cwd": tmp_path, "env": {**os.environ, "PATH": PATH}}
        done = subprocess.run(command, shell=True, timeout=PATIENCE, **pipes, **place)
        assert done.returncode == status, done.stdout
        printed = comparable(done.stdout, socket.gethostname())
        assert [line for line in comparable(shown) if line not in printed] == [], done.stdout

    check(copy, 0)
    check(watch, 1, report)
    assert report.startswith(blocks("README.md", "text")[0])
    (fix,) = blocks("docs/tutorial.md", "diff")
    old, new = ("".join(re.findall(rf"(?m)^\{sign}(.*\n)", fix)) for sign in "-+")
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace(old, new))
    check(run, 0, finished)
    check(run_on_four, 1, failure)


@pytest.mark.long
def test_the_slurm_pages_script_saves_at_a_signal_and_resumes(tmp_path):
    Path(tmp_path, "train.py").write_text(*blocks("docs/slurm.md", "python"))
    steps = []
    for _ in range(2):
        with Process([*COMMAND, "run", "-n", 2, "train.py"], cwd=tmp_path) as job:
            steps += {job.line_with(f"[rank {rank}] starting").split()[-1] for rank in (0, 1)}
            job.popen.terminate()
            assert job.exit_status() == 128 + signal.SIGTERM
        assert "wait for each other" not in job.output
    assert len(steps) == 2 and steps[0] == "0" != steps[1]
