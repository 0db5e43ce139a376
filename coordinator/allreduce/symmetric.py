"""For GPUs on one host: torch's symmetric memory for small tensors, NCCL for the rest.

This has not yet run on GPUs. Everything that needs one goes through `Kernels`.
"""

import importlib
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..model.text import name_ranks
from .arena import Arena
from .reducer import Reducer
from .selftest import Round
from .team import Team
from .vote import Unsupported, vote

#: The kernels are built for these dtypes only, and want a whole number of four-byte words.
DTYPES = (torch.float32, torch.bfloat16)
_WORD = 4
#: They are unrolled for these team sizes. For others, one-shot has a plain loop to fall back on.
_UNROLLED = (2, 4, 8)
MOST_MEMBERS = 8
#: Starting points, until someone measures them.
ONE_SHOT_BYTES = 256 << 10
BUFFER_BYTES = 4 << 20
_PROBE_WORDS = 1024


def algorithm(
    members: int, dtype: torch.dtype, nbytes: int
) -> Literal["one_shot", "two_shot", "nccl"]:
    if dtype not in DTYPES or nbytes % _WORD or not 0 < nbytes <= BUFFER_BYTES:
        return "nccl"
    if nbytes <= ONE_SHOT_BYTES:
        return "one_shot"
    return "two_shot" if members in _UNROLLED else "nccl"


def symmetric_rounds() -> list[Round]:
    """Each kernel at its limit, twice, and at each of the alignments that it is built for."""
    sizes = [4, 8, 16, *[ONE_SHOT_BYTES, BUFFER_BYTES] * 2, BUFFER_BYTES - 4, BUFFER_BYTES - 8]
    return [(dtype, size // dtype.itemsize) for dtype in DTYPES for size in sizes]


class Kernels:
    """The calls into torch that need GPUs."""

    def __init__(self, team: Team) -> None:
        # Imported here since only this path needs it, and every start would pay for it.
        self._module = importlib.import_module("torch.distributed._symmetric_memory")
        self._device = team.device
        self._group = team.group.group_name
        try:
            torch._C._distributed_c10d._resolve_process_group(self._group)
        except RuntimeError:
            reason = 'torch finds groups by name: it needs process_group="default"'
            raise Unsupported(reason) from None
        self._handle: Any = None
        self.buffer: Tensor = self._module.empty(
            BUFFER_BYTES // _WORD, dtype=torch.int32, device=team.device
        )

    def advertises(self, index: int) -> bool:
        # Equal indices mean that each rank sees only its own GPU, and the driver cannot be asked.
        own = self._device.index
        return index == own or torch.cuda.can_device_access_peer(own, index)

    def rendezvous(self) -> None:
        self._handle = self._module.rendezvous(self.buffer, self._group)

    def buffer_of(self, member: int) -> Tensor:
        buffer: Tensor = self._handle.get_buffer(member, self.buffer.shape, torch.int32)
        return buffer

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def one_shot(self, staged: Tensor) -> Tensor:
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce(staged, "sum", self._group)
        return total

    def two_shot(self, staged: Tensor) -> Tensor:
        torch.ops.symm_mem.two_shot_all_reduce_(staged, "sum", self._group)
        return staged


class SymmetricReducer(Reducer):
    """Signatures are compared between the processes, without waiting for the GPUs."""

    def __init__(self, team: Team, arena: Arena, kernels: Kernels) -> None:
        super().__init__(team, arena)
        self._kernels: Kernels | None = kernels

    def close(self) -> None:
        super().close()
        self._kernels = None

    def _owns(self, tensor: Tensor) -> bool:
        return tensor.device == self.team.device

    def _takes(self, tensor: Tensor) -> bool:
        return algorithm(self.team.size, tensor.dtype, tensor.nbytes) != "nccl"

    def _sum(self, arena: Arena, tensor: Tensor, signed: bytes) -> None:
        kernels = self._kernels
        self._compare(arena, signed)
        assert kernels is not None  # Once closed, the comparison raises.
        # Both kernels begin and end with a barrier between the GPUs, so one buffer is enough.
        staged = kernels.buffer.view(tensor.dtype)[: tensor.numel()]
        staged.copy_(tensor.view(-1))
        small = algorithm(self.team.size, tensor.dtype, tensor.nbytes) == "one_shot"
        tensor.view(-1).copy_(kernels.one_shot(staged) if small else kernels.two_shot(staged))


def connect(team: Team) -> Kernels:
    """A collective: maps every member's buffer into every other, and proves that it worked."""
    made: list[Kernels] = []

    def allocate() -> str:
        if team.size > MOST_MEMBERS:
            raise Unsupported(f"it serves at most {MOST_MEMBERS} ranks")
        with torch.inference_mode(False):
            made.append(Kernels(team))
        return str(team.device.index or 0)

    indices = [int(text) for text in vote(team, "could not allocate symmetric memory", allocate)]
    probe = _Trial(team, made[0])
    vote(team, "has no peer access", lambda: probe.ask_driver(indices))
    vote(team, "could not map its peers' memory", probe.map_and_mark)
    vote(team, "has no working peer access", probe.read_and_write_peers)
    vote(team, "has no working peer access", probe.check_peers_writes)
    return made[0]


@dataclass(frozen=True)
class _Trial:
    """Drivers advertise peer access that does not work, so every pair moves data both ways.

    Row r of a buffer belongs to member r. The data moves by arithmetic kernels, as it does in an
    all-reduce: a plain copy could go through the host and hide the fault.
    """

    team: Team
    kernels: Kernels

    def ask_driver(self, indices: list[int]) -> None:
        denied = [m for m, index in enumerate(indices) if not self.kernels.advertises(index)]
        self._refuse(denied, "the driver denies access to")

    def map_and_mark(self) -> None:
        self.kernels.rendezvous()
        self.kernels.buffer.zero_()
        self._write(self.team.rank)
        self.kernels.synchronize()

    def read_and_write_peers(self) -> None:
        members = range(self.team.size)
        unreadable = [member for member in members if not self._holds(member, member)]
        for member in members:
            if member != self.team.rank:
                self._write(member)
        self.kernels.synchronize()
        self._refuse(unreadable, "it reads wrong data from")

    def check_peers_writes(self) -> None:
        lost = [m for m in range(self.team.size) if not self._holds(self.team.rank, m)]
        self._refuse(lost, "it does not receive the writes of")

    def _row(self, owner: int, writer: int) -> Tensor:
        return self.kernels.buffer_of(owner)[writer * _PROBE_WORDS : (writer + 1) * _PROBE_WORDS]

    def _pattern(self, owner: int, writer: int) -> Tensor:
        first = (1 + owner * self.team.size + writer) * _PROBE_WORDS
        return torch.arange(first, first + _PROBE_WORDS, dtype=torch.int32, device=self.team.device)

    def _write(self, owner: int) -> None:
        torch.neg(self._pattern(owner, self.team.rank), out=self._row(owner, self.team.rank))

    def _holds(self, owner: int, writer: int) -> bool:
        return torch.equal(self._row(owner, writer).neg(), self._pattern(owner, writer))

    def _refuse(self, members: list[int], what: str) -> None:
        if members:
            raise Unsupported(f"{what} {name_ranks(self.team.ranks[m] for m in members)}")
