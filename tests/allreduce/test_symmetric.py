"""The CUDA path: its decisions on a stand-in, and the real thing where there are two GPUs."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from coordinator.allreduce import segment, symmetric
from coordinator.allreduce.negotiation import negotiate, set_up_gpus
from coordinator.allreduce.symmetric import BUFFER_BYTES, ONE_SHOT_BYTES, algorithm
from coordinator.allreduce.vote import VoteLost, vote
from coordinator.model.errors import Diagnosis
from tests.allreduce.teams import Teams
from tests.support import gpu_count


@pytest.mark.parametrize(
    ("members", "dtype", "nbytes", "expected"),
    [
        (2, torch.float32, 4, "one_shot"),
        (3, torch.bfloat16, ONE_SHOT_BYTES, "one_shot"),
        (8, torch.bfloat16, ONE_SHOT_BYTES + 4, "two_shot"),
        (4, torch.float32, BUFFER_BYTES, "two_shot"),
        (3, torch.float32, BUFFER_BYTES, "nccl"),
        (2, torch.float32, BUFFER_BYTES + 4, "nccl"),
        (2, torch.bfloat16, 6, "nccl"),
        (2, torch.float16, 64, "nccl"),
        (2, torch.int32, 64, "nccl"),
        (2, torch.float32, 0, "nccl"),
    ],
)
def test_only_what_the_kernels_accept_goes_to_them(members, dtype, nbytes, expected):
    assert algorithm(members, dtype, nbytes) == expected


class StandIn:
    """`Kernels` on shared memory, with torch's constraints. `flaw` applies to member 1."""

    def __init__(self, flaw, team):
        self.team, self.flaw = team, flaw if team.rank == 1 else None
        if self.flaw == "no memory":
            raise torch.OutOfMemoryError("out of memory")
        self.descriptor, self.address = segment.create(BUFFER_BYTES)
        self.buffer = self.map(self.address)

    def __del__(self):
        if hasattr(self, "descriptor"):
            os.close(self.descriptor)

    def map(self, address):
        return torch.frombuffer(segment.attach(address, BUFFER_BYTES), dtype=torch.int32)

    def advertises(self, index):
        return self.flaw != "denied"

    def rendezvous(self):
        self.buffers = [self.map(at) for at in vote(self.team, "", lambda: self.address)]

    def buffer_of(self, member):
        if member == 2 and self.flaw == "blind":
            return torch.zeros_like(self.buffer)
        if member == 2 and self.flaw == "writes lost":
            return self.buffers[member].clone()
        return self.buffers[member]

    def synchronize(self):
        pass

    def one_shot(self, staged):
        assert staged.dtype in (torch.float32, torch.bfloat16)
        assert staged.nbytes % 4 == 0 and staged.data_ptr() == self.buffer.data_ptr()
        dist.barrier()
        total = sum(buffer.view(staged.dtype)[: staged.numel()] for buffer in self.buffers)
        dist.barrier()
        return total

    def two_shot(self, staged):
        staged.copy_(self.one_shot(staged))
        if self.flaw == "wrong at the end":
            self.buffer[-1] = 0
        return staged


def set_up(flaw, team):
    with mock.patch.object(symmetric, "Kernels", functools.partial(StandIn, flaw)):
        try:
            return set_up_gpus(team).reducer
        except VoteLost as lost:
            return str(lost), lost.ranks


def check_sums(reducer):
    team = reducer.team
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        for numel in (0, 3, 4096, ONE_SHOT_BYTES, BUFFER_BYTES // 2 + 2):
            tensor = (torch.arange(2 * numel, device=team.device) % 5 + team.rank).to(dtype)[::2]
            expected = tensor.contiguous().clone()
            dist.all_reduce(expected, group=team.group)
            assert reducer.reduce(tensor).equal(expected), (dtype, numel)
    with pytest.raises(Diagnosis, match="passed different tensors"):
        reducer.reduce(torch.ones(4 + team.rank, device=team.device))


def test_on_a_stand_in_sums_equal_the_process_groups(teams):
    teams(2).run(lambda team: check_sums(set_up(None, team)))


@pytest.mark.parametrize(
    ("flaw", "culprit", "words"),
    [
        ("no memory", 11, "could not allocate symmetric memory: OutOfMemoryError"),
        ("denied", 11, "the driver denies access"),
        ("blind", 11, "it reads wrong data from rank 12"),
        ("writes lost", 12, "it does not receive the writes of rank 11"),
        ("wrong at the end", 11, "failed the self-test: element 1048575 of 1048576"),
    ],
)
def test_a_flaw_between_one_pair_loses_the_vote_everywhere(teams, flaw, culprit, words):
    [(reason, ranks)] = set(teams(4).run(functools.partial(set_up, flaw)))
    assert words in reason
    assert ranks == (culprit,)


@pytest.mark.skipif(not gpu_count(), reason="needs a GPU")
@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_on_gpus_sums_equal_nccls(size):
    def body(team):
        assert negotiate(team, "auto").path == "nccl"
        choice = negotiate(team, "require")
        check_sums(choice.reducer)
        return choice.path

    with Teams(size, "cuda") as teams:
        assert teams.run(body) == ["symmetric_memory"] * size
