"""What `coordinator run` says of a job that stands still."""

import json
import re
import signal
import subprocess
import textwrap
import time

import pytest

from coordinator import Timeouts
from tests.service.harness import COMMAND, Process, coordinator

HEAD = """\
import atexit, os, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def load_shard():
    print("loading", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
"""
STUCK = """
    if dist.get_rank() == 1:
        load_shard()
    dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(source, *options):
        (tmp_path / "job.py").write_text(HEAD + textwrap.dedent(source))
        return Process([*COMMAND, "run", "-n", 2, *options, "job.py"])

    return job


def test_by_default_it_says_who_is_awaited_and_the_job_goes_on(job, tmp_path):
    with job(STUCK) as run:
        line = run.line_with("waiting for rank 1: rank 1 is in load_shard (job.py:")
        (tmp_path / "go").touch()
        assert run.exit_status() == 0
    assert re.search(r"no progress for \d+ s; .* rank 0 waits in all_reduce #1", line)


def test_it_says_where_a_rank_is_stuck_while_exiting(job, tmp_path):
    with job("dist.barrier(); dist.get_rank() and atexit.register(load_shard)") as run:
        run.line_with("rank 1 is exiting, in load_shard (job.py:")
        (tmp_path / "go").touch()
        assert run.exit_status() == 0


@pytest.mark.parametrize(
    ("option", "words"), [("--stall", "no operation completed"), ("--timeout", "total time")]
)
def test_a_limit_ends_the_job_says_which_it_was_and_saves_the_report(job, tmp_path, option, words):
    with job(STUCK, option, "3s", "--report", "report.json") as run:
        assert run.exit_status() == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["kind"], report["ranks"]) == (1, "timeout", [1])
    assert words in report["text"]
    assert option in report["text"]
    assert "no progress" not in report["text"]
    assert report["evidence"][1]["stack"][-1]["function"] == "load_shard"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_shows_where_every_rank_was(job, tmp_path, number):
    source = "dist.barrier(); load_shard() if dist.get_rank() else time.sleep(600)"
    with job(source, "--report", "report.json") as run:
        run.line_with("loading")
        run.popen.send_signal(number)
        assert run.exit_status() == 128 + number
    assert "in load_shard" in run.output
    assert len(json.loads((tmp_path / "report.json").read_text())["evidence"]) == 2


def test_a_prompt_without_a_terminal_is_announced(job):
    with job(
        "dist.get_rank() and breakpoint()\npass", "--redirects", "3", "--log-dir", "logs"
    ) as run:
        run.line_with("rank 1 is at a debugger's prompt, with no terminal")


def test_without_recording_a_job_runs(job):
    source = "dist.barrier(); assert not hasattr(dist.Work.wait, '__wrapped__')"
    with job(source, "--no-record") as run:
        assert run.exit_status() == 0


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--report missing/report.json", "--report missing/report.json: can't write"),
        ("--report .", "--report .: can't write"),
        ("--stall soon", "--stall"),
        ("--stall 0", "--stall"),
        ("--stall 5 --no-record", "--stall needs the operation log"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(tmp_path, options, error):
    (tmp_path / "job.py").write_text("print('started')")
    done = coordinator("run", *options.split(), "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert error in done.stderr


def test_a_prompt_may_last_longer_than_the_heartbeats_limit(write):
    write("job.py", HEAD + "dist.get_rank() and breakpoint()\ndist.barrier()")
    command = [*COMMAND, "run", "-n", "2", "--stall", "5", "job.py"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as run:
        assert "debugger's prompt" in run.stderr.readline()
        time.sleep(Timeouts().heartbeat + 2)
        assert (run.communicate("continue\n")[1], run.returncode) == ("", 0)
