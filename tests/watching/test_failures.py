"""What the watch says of a job on one host, and what `kill` does."""

import json
import re
import signal
import time

import pytest

from tests.cli.support import run_here
from tests.watching.launcher import INIT

CYCLE = """
    if rank == 2: dist.recv(torch.zeros(1), 0)
    total()
"""
SAVING = """
    def save(*_):
        time.sleep({seconds}); mark("saved"); until("{then}"); os._exit(0)
    signal.signal(signal.SIGTERM, save)
    if rank == 0: until("never")
    total()
"""


def saved(job):
    return json.loads((job.folder / "report.json").read_text())


def test_a_deadlock_is_reported_once_with_its_line_and_the_job_is_left_alone(job):
    headline = job.start(CYCLE, watch="report='report.json'").says("deadlock")
    assert "rank 2 waits for message 1 from rank 0, which has sent 0" in headline
    assert "in <module>: if rank == 2: dist.recv(torch.zeros(1), 0)" in job.output
    assert "Timeouts" not in job.output
    assert "deadlock in the job" in run_here("ps").stdout
    assert all(rank.is_running for rank in job.ranks)
    job.ranks[1].signal(signal.SIGKILL)
    job.ends()
    assert job.said == [headline]
    assert (saved(job)["format"], saved(job)["kind"], saved(job)["ranks"]) == (1, "deadlock", [2])


def test_kill_does_not_wait_for_handlers_that_a_deadlock_keeps_from_running(job):
    init = f"signal.signal(signal.SIGTERM, lambda *_: None); {INIT}"
    began = time.monotonic()
    assert -signal.SIGKILL in job.start(CYCLE, init=init, watch="kill=True").ends()
    assert time.monotonic() - began < 30  # Which is the grace.
    assert len(job.said) == 1


def test_at_a_stall_a_rank_gets_to_save_its_work(job):
    job.start(SAVING.format(seconds=2, then="saved"), 2, watch="kill=True, stall=3").ranks[0].wait()
    assert (job.folder / "saved").exists()
    assert "rank 0 is in until" in job.says("timeout")


@pytest.mark.long
def test_a_save_gets_30_seconds_and_no_more(job):
    job.start(SAVING.format(seconds=28, then="never"), 2, watch="kill=True, stall=3").says("time")
    began = time.monotonic()
    assert job.ranks[0].wait() == -signal.SIGKILL
    assert (job.folder / "saved").exists()
    assert time.monotonic() - began < 40


@pytest.mark.long
def test_a_job_that_goes_on_after_a_stall_is_reported_at_its_next_failure_too(job):
    body = """
        rank or until("on")
        for _ in range(200): total(); time.sleep(0.01)
        dist.barrier() if rank == 1 else total()
    """
    job.start(body, watch="stall=3").says("timeout in the job")
    job.allow("on")
    assert "rank 1 calls barrier" in job.says("deadlock")


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("raise ValueError('bad \\x1b[2J shard')", "exception", r"ValueError: bad \x1b[2J shard"),
        ("sys.exit()", "exit", "exited with status 0 while others still needed it"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "exit", "(was killed by SIGKILL|died)"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "exit", "(was killed by SIGTERM|died)"),
        ("os._exit(3)", "exit", "(exited with status 3|died)"),
        ("dist.destroy_process_group(); until('never')", "unreachable", "is in until"),
        ("dist.all_reduce(torch.ones(4000))", "mismatch", "sizes differ"),
    ],
    ids=["raises", "returns", "killed", "terminated", "exits", "destroys", "sizes"],
)
def test_the_rank_at_fault_is_told_apart_from_its_victims(job, fault, kind, text):
    job.start(f"total()\nif rank == 1: {fault}\ntotal(); total()", watch="report='report.json'")
    headline = job.says("")
    assert text in headline or re.search(text, headline)
    job.ranks[1].signal(signal.SIGKILL)
    job.ends()
    assert (saved(job)["kind"], saved(job)["ranks"], len(job.said)) == (kind, [1], 1)


def test_ranks_that_the_launcher_ends_after_a_failure_are_not_blamed(job):
    job.start("total()\nif rank == 2: raise KeyError(5)\nuntil('never')").ranks[2].wait()
    for rank in job.ranks[:2]:
        rank.signal(signal.SIGTERM)
    job.ends()
    assert [re.sub(r" on \S+", "", line) for line in job.said] == [
        "rank 2 failed in the job: KeyError: 5"
    ]


def test_a_stopped_rank_is_named_and_not_killed(job):
    body = "total()\nif rank == 1: os.kill(os.getpid(), signal.SIGSTOP)\ntotal()"
    headline = job.start(body, watch="kill=True").says("no progress")
    assert "waiting for rank 1: rank 1 is stopped by a signal" in headline
    job.ranks[1].signal(signal.SIGCONT)
    assert job.ends() == [0, 0, 0]


def test_a_straggler_is_named(job):
    body = "while True: time.sleep(0.1 if rank == 1 else 0.01); total()"
    assert job.start(body).says("straggler").startswith("rank 1 is a straggler")


@pytest.mark.long
def test_a_rank_that_never_arrives_is_named_and_may_still_come(job):
    job.start("total()", [0, 2], size=3, watch="kill=True")
    headline = job.says("waiting for rank 1, which has not begun init_process_group")
    assert int(re.match(r"no progress for (\d+) s", headline)[1]) >= 20
    assert job.start("total()", [1], size=3).ends() == [0, 0, 0]


@pytest.mark.parametrize(
    ("absent", "text"), [(1, "rank 1, which has not begun"), (0, "rank 0, whose store does not")]
)
def test_a_stall_limits_the_wait_for_a_rank_to_arrive(job, absent, text):
    job.start("", [1 - absent], size=2, watch="kill=True, stall=1, report='report.json'")
    assert job.ends() == [-signal.SIGTERM]
    assert text in job.says("timeout in init_process_group")
    assert saved(job)["ranks"] == [absent]


def test_a_number_that_is_taken_twice_is_named(job):
    job.start("", [0, 1, 1], size=4, watch="kill=True")
    headline = job.says("mismatch in init_process_group")
    assert re.search(r"rank 1 was taken twice, by pid \d+ .* joined as ranks 2-3", headline)
    assert 0 not in job.ends()


def test_a_rank_with_another_world_size_is_named(job):
    job.start("", [0, 1], size=3).start("", [2], size=4)
    assert "rank 2 gave world_size=4, ranks 0-1 gave world_size=3" in job.says("mismatch")


def test_work_on_another_thread_than_the_one_that_made_the_group_is_judged(job):
    body = """
        def train():
            total(); dist.barrier() if rank == 1 else total()
        threading.Thread(target=train).start()
    """
    assert "rank 1 calls barrier" in job.start(body).says("deadlock")


def test_ps_inspect_and_trace_show_a_watched_job(job):
    job.start("total(); rank == 1 and until('never'); total()", hosts=2)
    job.says("waiting for rank 1")
    for rank in job.ranks[:2]:  # One is on the judge's host, and the other is not.
        found = json.loads(run_here("inspect", "--json", rank.pid).stdout)
        assert (found["size"], found["awaited"], found["state"]) == (3, [1], "ready")
        assert [each["pid"] for each in found["ranks"]] == [each.pid for each in job.ranks]
    rows = json.loads(run_here("ps", "--json").stdout)
    doing = [row["doing"] for row in rows if row["group"] == found["group"]]
    assert len(doing) == 2
    assert all(each.endswith("waiting for rank 1") for each in doing)
    assert run_here("inspect", job.ranks[1].pid, "--trace", job.folder / "trace").returncode == 0
    events = json.loads((job.folder / "trace").read_text())["traceEvents"]
    assert sum(event["name"] == "all_reduce" for event in events) == 3


def test_an_exception_is_named_although_its_rank_never_gets_through_its_exit(job):
    body = """
        import atexit; atexit.register(until, "never"); total()
        if rank == 1: raise KeyError(5)
        total()
    """
    assert job.start(body).says("KeyError: 5").startswith("rank 1 ")


def test_what_the_call_does_not_give_is_taken_from_the_variables(job):
    env = {"COORDINATOR_WATCH": "kill", "COORDINATOR_WATCH_REPORT": "report.json"}
    assert 0 not in job.start(CYCLE, env=env).ends()
    assert saved(job)["ranks"] == [2]
