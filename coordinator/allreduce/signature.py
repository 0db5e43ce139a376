"""What a member says about its tensor before anyone adds: size, dtype and route, in eight bytes."""

from collections.abc import Sequence

import torch

from ..model.errors import Diagnosis, FailureKind
from ..model.text import group_ranks, minority, name_ranks
from .segment import SIGNATURE_BYTES
from .team import Team

# The same on every rank, since preflight has compared torch's version.
_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_DENSE = 0x80

NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in _DTYPES}


def encode(numel: int, dtype: torch.dtype, dense: bool) -> bytes:
    return (numel << 8 | _CODES[dtype] | _DENSE * dense).to_bytes(SIGNATURE_BYTES, "little")


def _describe(signature: bytes) -> str:
    value = int.from_bytes(signature, "little")
    text = f"{value >> 8} elements of {NAMES[_DTYPES[value & (_DENSE - 1)]]}"
    return text if value & _DENSE else f"{text} (not a sum of plain dense tensors on its device)"


def mismatch(team: Team, members: Sequence[int], table: bytes) -> Diagnosis:
    """The error for a `table` that holds the differing signatures of `members`."""
    signatures = {
        team.ranks[member]: table[index * SIGNATURE_BYTES : (index + 1) * SIGNATURE_BYTES]
        for index, member in enumerate(members)
    }
    subsets = group_ranks(signatures, _describe)
    sides = "; ".join(f"{name_ranks(ranks)} passed {what}" for what, ranks in subsets.items())
    message = f"Ranks passed different tensors to {team.name}.all_reduce: {sides}"
    return Diagnosis(message, FailureKind.MISMATCH, minority(subsets.values()))
