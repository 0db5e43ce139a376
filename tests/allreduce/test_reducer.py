"""Mismatches, waiting, interruption and clean-up."""

import math
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from coordinator.allreduce import barrier
from coordinator.allreduce.negotiation import negotiate
from coordinator.diagnosis.operations import Series
from coordinator.model.errors import Diagnosis, FailureKind, PeerLost
from coordinator.oplog.layout import encode_detail
from coordinator.oplog.writer import LogWriter
from tests.allreduce.teams import Teams

ODD_ONES = [
    (9, torch.float32, "9 elements of float32"),
    (0, torch.float32, "0 elements of float32"),
    (1 << 20, torch.float32, "1048576 elements of float32"),
    (8, torch.int32, "8 elements of int32"),
    (8, torch.complex64, "8 elements of complex64"),
]


def until_asleep(function="_sleep"):
    """Returns the names in the stack of another thread, once it is in `function`."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        for thread, frame in sys._current_frames().items():
            names = [entry.f_code.co_name for entry, _ in traceback.walk_stack(frame)]
            if thread != threading.get_ident() and function in names:
                return names
        time.sleep(0.001)
    raise TimeoutError(f"no thread reached {function}")


def record(reducer):
    log = LogWriter()
    counter = log.counters.counter(Series("custom"))
    reducer.record(log, counter, lambda tensor: encode_detail("all_reduce"))
    return log, counter


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0,) * 5, (0, 1, 0, 1), (0, 0, 1)], ids=str)
def test_a_different_tensor_is_a_mismatch_on_every_rank_and_harms_nothing(teams, hosts):
    def body(team):
        reducer = negotiate(team, "auto").reducer
        log, counter = record(reducer)
        odd = team.rank == 2
        for numel, dtype, words in ODD_ONES:
            tensor = torch.ones(numel, dtype=dtype) if odd else torch.ones(8)
            with pytest.raises(Diagnosis, match=f"rank 12 passed {words}; ranks 10-11") as caught:
                reducer.reduce(tensor)
            assert (caught.value.kind, caught.value.ranks) == (FailureKind.MISMATCH, (12,))
            assert tensor.eq(1).all()
            assert reducer.reduce(torch.ones(8)).eq(team.size).all()
        return counter.issued, log.is_waiting

    assert set(teams(len(hosts)).run(body, hosts=hosts)) == {(2 * len(ODD_ONES), False)}


def test_two_ranks_that_differ_blame_nobody(teams):
    errors = teams(2).attempt(
        lambda team: negotiate(team, "auto").reducer.reduce(torch.ones(1 + team.rank))
    )
    assert [(error.kind, error.ranks) for error in errors] == [(FailureKind.MISMATCH, ())] * 2


def test_something_other_than_a_tensor_is_refused_before_it_counts(teams):
    def body(team):
        reducer = negotiate(team, "auto").reducer
        _, counter = record(reducer)
        with pytest.raises(TypeError, match="takes a tensor, not list"):
            reducer.reduce([1.0])
        return counter.issued

    assert teams(2).run(body) == [0, 0]


@pytest.mark.parametrize(("size", "waiter"), [(2, 0), (4, 0), (4, 3)])
@pytest.mark.parametrize("stop", ["interrupt", "close"])
def test_a_waiting_rank_sleeps_is_visible_and_gives_way_to_an_abort(teams, size, waiter, stop):
    def body(team):
        reducer = negotiate(team, "auto").reducer
        log, counter = record(reducer)
        reducer.reduce(torch.ones(6))
        if team.rank != waiter:
            return
        with ThreadPoolExecutor(1) as pool:
            thread = pool.submit(threading.get_native_id).result()
            waiting = pool.submit(reducer.reduce, torch.ones(6))
            try:
                assert "wait_for_peers" in until_asleep()
                deadline = time.monotonic() + 30
                while psutil.Process(thread).status() != psutil.STATUS_SLEEPING:
                    assert time.monotonic() < deadline
                assert (counter.issued, log.is_waiting) == (2, True)
                with pytest.raises(RuntimeError, match="Two threads"):
                    reducer.reduce(torch.ones(6))
            finally:
                getattr(reducer, stop)()
            assert isinstance(waiting.exception(30), PeerLost)
        with pytest.raises(PeerLost):
            reducer.reduce(torch.ones(6))

    teams(size).run(body, timeout=math.inf)


def test_a_wait_ends_at_the_timeout_and_the_reducer_stays_broken(teams):
    def body(team):
        reducer = negotiate(team, "auto").reducer
        assert reducer._arena.barrier.timeout == team.timeout
        reducer._arena.barrier.timeout = 0.05  # Too short for the self-test on a busy machine.
        if team.rank == 0:
            with pytest.raises(PeerLost, match=r"Timed out after 0\.05 s"):
                reducer.reduce(torch.ones(1))
            with pytest.raises(PeerLost, match="earlier all-reduce was cut short"):
                reducer.reduce(torch.ones(1))

    teams(2).run(body)


@pytest.mark.parametrize(("size", "leaver"), [(2, 1), (4, 0), (4, 2)])
def test_nobody_waits_on_for_a_member_that_has_left(teams, size, leaver):
    def body(team):
        reducer = negotiate(team, "auto").reducer
        assert reducer.reduce(torch.ones(1)).item() == size  # Its last one is whole for all.
        if team.rank == leaver:
            return reducer.close()
        with pytest.raises(PeerLost, match="has left the group"):
            reducer.reduce(torch.ones(1))

    teams(size).run(body, timeout=math.inf)


def test_a_member_spins_only_while_no_peer_is_on_its_cpu(teams):
    def tries_before_sleeping(team):
        cpus = sorted(os.sched_getaffinity(0))
        reducer, tries = negotiate(team, "auto").reducer, []
        try:
            for cpu in (cpus[0], cpus[-team.rank]):
                os.sched_setaffinity(0, [cpu])
                reducer.reduce(torch.ones(1))
                with mock.patch.object(barrier, "_try_wait", return_value=-1) as try_wait:
                    reducer.reduce(torch.ones(1))
                tries.append(try_wait.call_count)
                team.cpu_group.barrier().wait()
        finally:
            os.sched_setaffinity(0, cpus)
        return tries

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    together, apart = teams(2).run(tries_before_sleeping)[0]
    assert together < apart


@pytest.mark.parametrize("timeout", [1e10, math.inf])
def test_a_huge_timeout_does_not_overflow_between_hosts(teams, timeout):
    def body(team):
        reducer = negotiate(team, "require").reducer
        time.sleep(0.02 * team.rank)
        return reducer.reduce(torch.ones(1)).item()

    assert teams(2).run(body, hosts=(0, 1), timeout=timeout) == [2, 2]


def test_a_leader_whose_peer_host_dies_is_a_victim():
    def body(team):
        reducer = negotiate(team, "require").reducer
        if team.rank == 1:
            threading.Timer(0.2, os._exit, [0]).start()  # After this reply has left.
            return
        with pytest.raises(PeerLost, match="Lost another host"):
            reducer.reduce(torch.ones(1))

    with Teams(2) as teams:
        teams.run(body, hosts=(0, 1))


def test_closing_returns_the_memory_and_its_descriptors(teams):
    def held():
        maps = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in maps if "memfd:coordinator" in line}, psutil.Process().num_fds()

    def body(team):
        maps, descriptors = held()
        reducer = negotiate(team, "auto").reducer
        reducer.reduce(torch.ones(5))
        ours = held()[0] - maps
        reducer.close()
        assert len(ours) == 1
        assert not held()[0] & ours
        assert held()[1] <= descriptors

    teams(4).run(body)
