"""Checks a path against the process group before anyone relies on it.

In each round a member contributes `slope * ramp + offset`, with a slope and an offset of its own.
The process group sums the slopes and offsets, in one small all-reduce, and that gives its answer
for every element of every round. Values differ by position, member and round, so data that is
misplaced, missing or stale shows, and all are integers whose sum does not depend on the order.
"""

import random
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from coordinator.allreduce.arena import HALVES, ONE_SHOT_BYTES
from coordinator.allreduce.reducer import DTYPES
from coordinator.allreduce.segment import Layout
from coordinator.allreduce.signature import NAMES
from coordinator.allreduce.team import Team
from coordinator.allreduce.vote import Refusal

Round = tuple[torch.dtype, int]
#: Rounds reuse coefficients after this many.
_VARIANTS = 32


def shared_memory_rounds(layout: Layout) -> list[Round]:
    """Both sets of slots in full, twice; each algorithm at its limit; chunks; every dtype."""
    full = layout.slot_bytes // 4
    one_shot = min(ONE_SHOT_BYTES // 4, full // 2)
    sizes = [full, full, full, full + 67, one_shot, one_shot]
    return [(torch.int32, size) for size in sizes] + [(dtype, 67) for dtype in DTYPES]


class Answers:
    """This member's coefficients, and their sums by the process group. A collective."""

    def __init__(self, team: Team) -> None:
        draw = random.Random(team.rank)
        self.own = [[draw.randrange(1 << 16) for _ in range(_VARIANTS)] for _ in range(2)]
        # Small enough for any float: eight members' terms add up to less than 256.
        self.own += [[draw.randint(1, top) for _ in range(_VARIANTS)] for top in (3, 10)]
        hosts = sorted(set(team.hosts))
        sums = torch.zeros(len(hosts), 4, _VARIANTS, dtype=torch.int64, device="cpu")
        host = hosts.index(team.hosts[team.rank])
        sums[host] = torch.tensor(self.own, device="cpu")
        sums = sums.to(team.device)
        dist.all_reduce(sums, group=team.group)
        self.host: list[list[int]] = sums[host].tolist()
        self.team: list[list[int]] = sums.sum(0).tolist()


class SelfTest:
    def __init__(self, rounds: Sequence[Round], device: torch.device) -> None:
        self._rounds = rounds
        longest = max(numel for _, numel in rounds)
        self._ramp = torch.arange(longest, dtype=torch.int32, device=device)
        self._given, self._expected = torch.empty_like(self._ramp), torch.empty_like(self._ramp)

    def run(
        self, reduce: Callable[[Tensor], object], own: list[list[int]], sums: list[list[int]]
    ) -> str | None:
        """Describes the first wrong sum. Runs every round regardless, since peers do."""
        fault = None
        for index, (dtype, numel) in enumerate(self._rounds):
            tensor = self._fill(self._given, own, index)
            reduce(tensor)
            expected = self._fill(self._expected, sums, index)
            if fault is None and not _same(tensor, expected):
                at = int((tensor != expected).nonzero()[0])
                fault = (
                    f"element {at} of {numel} ({NAMES[dtype]}, round {index + 1}) "
                    f"is {tensor[at].item()}, and the process group says {expected[at].item()}"
                )
        return fault

    def _fill(self, space: Tensor, coefficients: list[list[int]], index: int) -> Tensor:
        dtype, numel = self._rounds[index]
        slope, offset, small_slope, small_offset = (row[index % _VARIANTS] for row in coefficients)
        ramp = self._ramp[:numel]
        if dtype.is_floating_point:
            ramp = ramp % (7 if dtype in HALVES else 1021)
            slope, offset = small_slope, small_offset
        # Integers wrap around, the same way in the terms and in their sum.
        return torch.mul(ramp, slope, out=space[:numel]).add_(offset).to(dtype)


def _same(left: Tensor, right: Tensor) -> bool:
    if left.is_cpu:  # numpy compares several times faster than `torch.equal`.
        return bool((left.view(torch.uint8).numpy() == right.view(torch.uint8).numpy()).all())
    return torch.equal(left, right)


def refuse_if(fault: str | None) -> None:
    if fault is not None:
        raise Refusal(fault)
