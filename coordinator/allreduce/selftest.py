"""Checks a path against the process group before anyone relies on it.

In each round a member contributes a ramp times a factor of its own. The process group sums the
factors, in one small collective, and that gives its answer for every element of every round. Values
differ by position, member and round, so data that is misplaced, missing or stale shows, and all
are integers whose sum does not depend on the order of the additions.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .arena import HALVES, one_shot_bytes
from .reducer import DTYPES
from .segment import Layout
from .signature import NAMES
from .team import Team
from .vote import Unsupported

Round = tuple[torch.dtype, int]
#: Long enough for vector loops, with a remainder that no team size up to 64 divides.
SMALL = 67
_MOST_ROUNDS = 32
#: gloo's all-reduce is a ring, whose messages grow with the square of the team.
_LARGEST_RING = 8


def shared_memory_rounds(layout: Layout) -> list[Round]:
    """Both sets of slots in full, twice; chunks; each algorithm at its limit; every dtype."""
    full = layout.slot_bytes // 4
    sizes = [full, full, full, full + SMALL]
    if not layout.direct:
        sizes += [one_shot_bytes(layout) // 4] * 2
    return [(torch.int32, size) for size in sizes] + [(dtype, SMALL) for dtype in DTYPES]


def draw_factors(members: int) -> Tensor:
    """By member, by whether the dtype is floating, and by round. The same on every rank."""
    shape, draw = (members, 2, _MOST_ROUNDS), torch.Generator("cpu").manual_seed(0)
    factors = torch.randint(1 << 20, shape, generator=draw, device="cpu")
    # For integers: odd, so that no bit of the ramp is lost. For floats: small enough that the
    # terms of eight members add up exactly even in bfloat16.
    factors[:, 0] |= 1
    factors[:, 1] = factors[:, 1] % 4 + 1
    return factors


class Factors:
    """This member's factors for each round, and their sums over its host and its team.

    Making one is a collective. In a large team each member adds the factors up for itself.
    """

    def __init__(self, team: Team) -> None:
        terms = draw_factors(team.size)
        own = terms[team.rank]
        self.own: list[list[int]] = own.tolist()
        if team.size > _LARGEST_RING:
            on_host, overall = terms[team.neighbours].sum(0), terms.sum(0)
        else:
            sums = own.new_zeros(team.size, *own.shape)
            sums[team.neighbours[0]] = own
            sums = sums.to(team.device)
            team.group.allreduce([sums]).wait()
            on_host, overall = sums[team.neighbours[0]], sums.sum(0)
        self.host: list[list[int]] = on_host.tolist()
        self.team: list[list[int]] = overall.tolist()


class SelfTest:
    def __init__(self, rounds: Sequence[Round], device: torch.device) -> None:
        self._rounds = rounds
        longest = max(numel for _, numel in rounds)
        self._ramp = torch.arange(1, longest + 1, dtype=torch.int32, device=device)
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

    def _fill(self, space: Tensor, factors: list[list[int]], index: int) -> Tensor:
        dtype, numel = self._rounds[index]
        ramp = self._ramp[:numel]
        if dtype.is_floating_point:
            ramp = ramp % (7 if dtype in HALVES else 1021) + 1
        factor = factors[dtype.is_floating_point][index]
        if dtype is torch.int64:  # Its sum outgrows the int32 that `space` holds.
            return ramp.long() * factor
        # Narrower integers wrap around, the same way in the terms and in their sum.
        return torch.mul(ramp, factor, out=space[:numel]).to(dtype)


def _same(left: Tensor, right: Tensor) -> bool:
    if left.is_cpu and left.dtype is torch.int32:  # numpy is several times faster at this.
        return bool((left.numpy() == right.numpy()).all())
    return torch.equal(left, right)


def refuse_if(fault: str | None) -> None:
    if fault is not None:
        raise Unsupported(fault)
