"""The choice of path, the self-test and the vote."""

import contextlib
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from coordinator.allreduce import hierarchical
from coordinator.allreduce.negotiation import negotiate, reason_not_to_try
from coordinator.allreduce.reducer import DTYPES
from coordinator.allreduce.segment import Layout
from coordinator.allreduce.selftest import SelfTest, draw_factors, shared_memory_rounds
from coordinator.model.errors import FailureKind
from tests.allreduce import faults
from tests.allreduce.teams import Teams


def choose(mode="auto", rank=None, fault=None):
    def body(team):
        with fault() if team.rank == rank else contextlib.nullcontext():
            choice = negotiate(team, mode)
        total = torch.ones(3)
        if choice.reducer is None:
            dist.all_reduce(total, group=team.group)
        else:
            choice.reducer.reduce(total)
        assert total.eq(team.size).all()
        return choice.path, choice.reason

    return body


@pytest.mark.parametrize(
    ("mode", "hosts", "path", "reason"),
    [
        ("auto", (4, 4, 4), "shared_memory", None),
        ("auto", (0, 1, 0), "hierarchical", None),
        ("auto", (0, 1, 2), "gloo", "no two ranks share a host"),
        ("require", (0, 1, 2), "hierarchical", None),
        ("off", (0, 0, 0), "gloo", 'custom_all_reduce is "off"'),
    ],
)
def test_the_path_follows_the_mode_and_the_hosts(teams, mode, hosts, path, reason):
    assert teams(3).run(choose(mode), hosts=hosts) == [(path, reason)] * 3


def test_on_cuda_only_require_on_one_host_selects_symmetric_memory():
    assert "not yet run" in reason_not_to_try("auto", "cuda", (0, 0))
    assert "across hosts" in reason_not_to_try("require", "cuda", (0, 0, 1))
    assert reason_not_to_try("require", "cuda", (0, 0)) is None


@pytest.mark.parametrize("hosts", [(0, 0), (0, 0, 0, 0), (0, 0, 1, 1)], ids=str)
@pytest.mark.parametrize(
    ("rank", "fault", "pattern"),
    [
        (0, faults.no_room, r"rank 10 could not create shared memory: .*too large for \d+ bytes"),
        (1, faults.other_pid_namespace, "rank 11 could not open the shared .* pid namespace$"),
        (
            1,
            faults.crash_in_the_self_test,
            r"rank 11 failed the self-test: MemoryError: none \\x1b",
        ),
        (1, faults.deep_in_the_buffer, r"rank 11 failed the self-test: element \d{6} of"),
        (0, faults.only_sometimes, r"rank 10 failed the self-test: .*round 3\)"),
        (1, faults.stale_slot, r"ranks 10-1\d failed the self-test: element 0 .*round 3\)"),
    ],
)
def test_when_one_rank_fails_all_fall_back_and_say_who_and_why(teams, hosts, rank, fault, pattern):
    [(path, reason)] = set(teams(len(hosts)).run(choose("auto", rank, fault), hosts=hosts))
    assert path == "gloo"
    assert re.match(pattern, reason), reason


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_self_test_covers_every_dtype(teams, dtype):
    body = choose("auto", 1, lambda: faults.wrong_sum(lambda _, chunk, __: chunk.dtype == dtype))
    assert {path for path, _ in teams(2).run(body)} == {"gloo"}


@pytest.mark.parametrize("two_shot", [False, True])
def test_the_self_test_covers_both_algorithms(teams, two_shot):
    def when(arena, chunk, _):
        return chunk.numel() > 1000 and arena.plan(chunk)[0].two_shot == two_shot

    body = choose("auto", 3, lambda: faults.wrong_sum(when))
    assert {path for path, _ in teams(4).run(body)} == {"gloo"}


def test_the_self_test_covers_the_step_between_hosts(teams):
    body = choose("auto", 2, lambda: mock.patch.object(hierarchical, "add_in_order"))
    [(path, reason)] = set(teams(4).run(body, hosts=(0, 0, 1, 1)))
    assert path == "gloo"
    assert reason.startswith("ranks 12-13 failed the self-test")


def test_require_fails_on_every_rank_and_names_the_culprit_alone(teams):
    for error in teams(3).attempt(choose("require", 2, faults.crash_in_the_self_test)):
        assert (error.kind, error.ranks) == (FailureKind.EXCEPTION, (12,))
        assert 'custom_all_reduce is "require", but in group tp rank 12' in str(error)


def test_the_users_defaults_neither_matter_nor_change(teams):
    def body(team):
        before = torch.get_rng_state(), random.getstate()
        with torch.device("meta"), torch.inference_mode():
            reducer = negotiate(team, "require").reducer
        assert torch.get_rng_state().equal(before[0])
        assert random.getstate() == before[1]
        return reducer.reduce(torch.ones(67)).unique().tolist()

    assert teams(3).run(body, hosts=(0, 0, 1)) == [[3]] * 3


@pytest.mark.parametrize("size", [64, 192])
def test_right_sums_pass_the_self_test_however_many_ranks_share_a_host(size):
    rounds, factors = shared_memory_rounds(Layout(size, size)), draw_factors(size).tolist()
    test, terms = SelfTest(rounds, torch.device("cpu")), []
    for own in factors:
        test.run(lambda tensor: terms.append(tensor.clone()), own, own)
    sums = (torch.stack(terms[index :: len(rounds)]).sum(0) for index in range(len(rounds)))
    overall = torch.tensor(factors).sum(0).tolist()
    assert test.run(lambda tensor: tensor.copy_(next(sums)), factors[0], overall) is None


def test_a_large_team_passes_too():
    with Teams(11) as teams:
        assert set(teams.run(choose())) == {("shared_memory", None)}
        assert set(teams.run(choose(), hosts=(0,) * 9 + (1, 2))) == {("hierarchical", None)}
