"""Watched ranks that disagree and do not hang."""

import json
import signal

import pytest

ODD = "dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))\n"
WORDS = "dtypes differ in all_reduce #1 of group 'world': rank 1 gives Int[4], ranks 0,2 give Float"
SLIP = """
    for step in range(20):
        if (rank, step) != (2, 10): total()
        total()
    if rank == 2: total()
"""


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_mismatch_on_the_last_line_is_reported_and_changes_no_status(job, hosts):
    job.start("until('on')\n" + ODD, hosts=hosts, watch="report='report.json'")
    job.has_met().allow("on")
    assert job.ends() == [0, 0, 0]
    assert [WORDS in line for line in job.said] == [True]
    assert json.loads((job.folder / "report.json").read_text())["ranks"] == [1]
    assert job.output.count("in <module>: dist.all_reduce(torch.ones(4") >= 2


def test_a_mismatch_in_a_job_that_is_over_at_once_is_reported(job):
    job.start(ODD + "os._exit(0)").ends()
    assert [WORDS in line for line in job.said] == [True]


def test_kill_ends_a_job_that_goes_on_with_wrong_numbers(job):
    statuses = job.start(ODD + "until('never')", hosts=2, watch="kill=True").ends()
    assert (statuses, [WORDS in line for line in job.said]) == ([-signal.SIGTERM] * 3, [True])


def test_a_slip_gets_one_notice_and_is_never_killed(job):
    assert job.start(SLIP, watch="kill=True").ends() == [0, 0, 0]
    assert [line.partition(",")[0] for line in job.said] == [
        "rank 2 has slipped out of step with ranks 0-1 at collective #21 of group 'world'"
    ]


def test_a_rank_that_leaves_is_named_even_if_all_swallow_their_errors(job):
    job.start("try: rank == 1 or total()\nexcept RuntimeError: pass").ends()
    assert ["rank 1 exited with status 0 while others" in line for line in job.said] == [True]
