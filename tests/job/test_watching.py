"""What `coordinator run` says of a job that stands still."""

import json
import re
import signal
import subprocess
import textwrap
import time

import pytest

from coordinator import Timeouts
from tests.service.harness import COMMAND

HEAD = """\
import atexit, os, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def load_shard(until="never said"):
    while until not in open(os.environ["COMMAND_STDERR"]).read():
        time.sleep(0.05)
"""
STUCK = """
    if dist.get_rank() == 1:
        load_shard()
    dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def job(write, warm):
    def job(source, *options):
        write("job.py", HEAD + textwrap.dedent(source))
        return warm("run", "-n", 2, *options, "job.py")

    return job


def test_by_default_it_says_who_is_awaited_or_stuck_in_its_exit_and_the_job_goes_on(job):
    done = job("""
        if dist.get_rank() == 1:
            load_shard(until="waiting for rank 1: rank 1 is in load_shard (job.py:")
            atexit.register(load_shard, until="rank 1 is exiting, in load_shard (job.py:")
        dist.all_reduce(torch.ones(1))
    """)
    assert done.returncode == 0
    assert re.search(r"no progress for \d+ s; .* rank 0 waits in all_reduce #1", done.stderr)


@pytest.mark.parametrize(
    ("option", "words"), [("--stall", "no operation completed"), ("--timeout", "total time")]
)
def test_a_limit_ends_the_job_says_which_it_was_and_saves_the_report(job, tmp_path, option, words):
    assert job(STUCK, option, "2s", "--report", "report.json").returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["kind"], report["ranks"]) == (1, "timeout", [1])
    assert words in report["text"]
    assert option in report["text"]
    assert "no progress" not in report["text"]
    assert report["evidence"][1]["stack"][-1]["function"] == "load_shard"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_shows_where_every_rank_was(job, tmp_path, number):
    source = f"""
        def interrupt():
            os.kill(int(os.environ["COMMAND_PID"]), {int(number)})
            time.sleep(600)

        dist.barrier()
        interrupt() if dist.get_rank() else time.sleep(600)
    """
    done = job(source, "--report", "report.json")
    assert (done.returncode, "in interrupt" in done.stderr) == (128 + number, True)
    assert len(json.loads((tmp_path / "report.json").read_text())["evidence"]) == 2


def test_without_recording_a_job_runs(job):
    source = "dist.barrier(); assert not hasattr(dist.Work.wait, '__wrapped__')"
    assert job(source, "--no-record").returncode == 0


@pytest.mark.long
def test_a_prompt_without_a_terminal_is_announced_and_may_outlast_the_heartbeats_limit(write):
    write("job.py", HEAD + "dist.get_rank() and breakpoint()\ndist.barrier()")
    options = ["-n", "2", "--stall", "5", "--redirects", "3", "--log-dir", "logs"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", *options, "job.py"], text=True, **pipes) as run:
        assert "rank 1 is at a debugger's prompt, with no terminal" in run.stderr.readline()
        time.sleep(Timeouts().heartbeat + 2)
        assert (run.communicate("continue\n")[1], run.returncode) == ("", 0)
