"""Sums, against the process group's."""

import functools
import hashlib

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.allreduce.arena import CACHED_SHAPES, HALVES, one_shot_bytes
from coordinator.allreduce.hierarchical import PIECE_BYTES, SWAP_BYTES
from coordinator.allreduce.negotiation import negotiate
from coordinator.allreduce.reducer import DTYPES
from coordinator.allreduce.segment import Layout

HOSTS = [
    *[(0,) * size for size in (2, 3, 4, 5)],
    (0, 1),
    (0, 0, 1, 1),
    (7, 3, 7, 5, 3),
    (0, 1, 1, 1, 1),
]
LAYOUTS = {
    "plain": lambda make, n: make(n),
    "strided": lambda make, n: make(2 * n)[::2],
    "offset": lambda make, n: make(n + 1)[1:],
    "transposed": lambda make, n: make(n // 3 * 3).view(3, n // 3).t(),
}


@functools.cache
def reducer_of(team):
    return negotiate(team, "require").reducer


def limits(hosts):
    """The sizes in bytes at which the algorithm changes."""
    layout = Layout(hosts.count(hosts[-1]), len(hosts))
    local = [one_shot_bytes(layout), layout.slot_bytes, 2 * layout.slot_bytes]
    return local + ([SWAP_BYTES, PIECE_BYTES] if len(set(hosts)) > 1 else [])


def noise(dtype, seed, numel):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(numel, generator=generator).to(dtype)
    return torch.randint(-(2**62), 2**62, (numel,), generator=generator).to(dtype)


def compare_with_gloo(dtype, numel, layout, team):
    tensor = LAYOUTS[layout](functools.partial(noise, dtype, numel + team.rank), numel)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    expected = tensor.to(wide, copy=True).contiguous()
    dist.all_reduce(expected, group=team.group)
    assert reducer_of(team).reduce(tensor) is tensor
    torch.testing.assert_close(tensor, expected.to(dtype))
    return hashlib.sha256(tensor.flatten().clone().view(torch.uint8).numpy()).digest()


@pytest.mark.parametrize("hosts", HOSTS, ids=str)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(data=st.data(), dtype=st.sampled_from(DTYPES), layout=st.sampled_from(list(LAYOUTS)))
def test_every_rank_gets_the_process_groups_sum_and_the_same_bits(
    teams, hosts, data, dtype, layout
):
    around = [max(size // dtype.itemsize + step, 0) for size in limits(hosts) for step in (0, 1)]
    numel = data.draw(st.one_of(st.sampled_from(around), st.integers(0, 5000)))
    body = functools.partial(compare_with_gloo, dtype, numel, layout)
    assert len(set(teams(len(hosts)).run(body, hosts=hosts))) == 1


@pytest.mark.parametrize("hosts", HOSTS[1:4] + HOSTS[5:], ids=str)
def test_half_precision_is_rounded_only_once(teams, hosts):
    def body(team):
        for dtype in HALVES:
            big = 2 / torch.finfo(dtype).eps  # Adding one to it changes nothing.
            for numel in (1, 100, 100_000, 600_000):
                value = {0: big, team.size - 1: -big}.get(team.rank, 1)
                total = reducer_of(team).reduce(torch.full((numel,), value, dtype=dtype))
                assert total.eq(team.size - 2).all(), (dtype, numel)

    teams(len(hosts)).run(body, hosts=hosts)


@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.long), 5])
def test_back_to_back_sums_never_see_each_others_data(teams, size):
    def body(team):
        for turn in range(3 * CACHED_SHAPES):
            numel = (turn, 5, 40_000, 5)[turn % 4] + turn % 2 * (turn % 300)
            total = reducer_of(team).reduce(torch.full((numel,), turn * (team.rank + 1)))
            assert total.eq(turn * size * (size + 1) // 2).all()

    teams(size).run(body)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("hosts", [(0, 0), (0, 0, 0, 0), (0, 0, 1)], ids=str)
def test_any_tensor_that_can_be_summed_is(teams, hosts):
    def body(team):
        reduce, size = reducer_of(team).reduce, team.size
        with torch.inference_mode():
            inferred = torch.ones(11)
            assert reduce(torch.ones(11)).eq(size).all()
        leaf = torch.ones(11, requires_grad=True)
        ones = [
            *(inferred, torch.ones(11), leaf * 1, leaf, torch.nn.Parameter(torch.ones(11))),
            *(torch.tensor(1.0), torch.ones(2, 0), torch.ones(2, 1, 3)),
            torch.ones(3, dtype=torch.complex64),
        ]
        for tensor in ones:
            assert reduce(tensor) is tensor
            assert tensor.eq(size).all()
        assert leaf.is_leaf
        base = torch.ones(4)
        reduce(base.as_subclass(Tagged)[::2])
        assert base.tolist() == [size, 1, size, 1]
        assert reduce(torch.tensor([1 + 1j]).conj()).item() == size * (1 - 1j)
        negated = torch.tensor([1j]).conj().imag if team.rank else torch.tensor([-1.0])
        assert reduce(negated).item() == -size
        with pytest.raises(RuntimeError, match="single memory location"):
            reduce(torch.ones(1).expand(2))
        for dtype in (torch.uint32, torch.int32, torch.uint32, torch.uint16, torch.uint64):
            assert reduce(torch.ones(2, dtype=dtype)).tolist() == [size, size]
        assert reduce(torch.tensor([team.rank == 0, False])).tolist() == [True, False]
        assert reduce(torch.eye(2).to_sparse()).to_dense().equal(size * torch.eye(2))
        special = reduce(torch.tensor([torch.inf, torch.nan, 3e38]))
        assert str(special.tolist()) == "[inf, nan, inf]"

    teams(len(hosts)).run(body, hosts=hosts)
