"""Chooses a rank's device, and proves that it works."""

import os

import psutil
import torch

from ...model.errors import unplaceable
from ...protocol.messages import Identity
from ..hosting_interface import Hosting


def resolve_kind(asked: str) -> str:
    if asked != "auto":
        return asked
    return "cuda" if torch.cuda.is_available() else "cpu"


def gpu_index(identity: Identity, hosting: Hosting, share: bool) -> int:
    """Entries of CUDA_VISIBLE_DEVICES are opaque: only their count and order matter."""
    count = torch.cuda.device_count()
    index = identity.gpu
    if index is None:
        index = hosting.default_gpu(identity.local_rank, count)
    if share and count:
        return index % count
    if index >= count:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        shown = "unset" if visible is None else repr(visible)
        fewer = (
            "Use fewer ranks on this host, share_gpus=True for development, or" if count else "Use"
        )
        raise unplaceable(
            f"rank {identity.rank} needs GPU {index}, but torch {torch.__version__} sees {count} "
            f'on {identity.host} (CUDA_VISIBLE_DEVICES is {shown}). {fewer} device="cpu".',
            (identity.rank,),
        )
    return index


def claim(kind: str, identity: Identity, hosting: Hosting, share: bool) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index(identity, hosting, share))
    torch.cuda.set_device(device)
    return device


def sharing_variables(identity: Identity) -> dict[str, str]:
    """For a rank that may be on another's GPU, which NCCL allows only to ranks of different hosts.

    A host's first ranks, one for each GPU, stay as they are. Each further set poses as a host.
    """
    if not (turn := identity.local_rank // torch.cuda.device_count()):
        return {}
    return {"NCCL_HOSTID": f"{identity.host}-{identity.host_index}-{turn}"}


def check_dtype(device: torch.device, dtype: str | None) -> None:
    if device.type == "cuda" and dtype == "bfloat16" and not torch.version.hip:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise ValueError(
                f"dtype bfloat16 needs compute capability 8.0, but "
                f"{torch.cuda.get_device_name(device)} has {major}.{minor}. Use float16."
            )


def exercise(device: torch.device, dtype: str | None) -> None:
    """A kernel and a copy back, which is where a broken driver or a wrong build first shows."""
    ones = torch.ones(8, dtype=getattr(torch, dtype or "float32"), device=device)
    if (total := (ones + ones).sum().item()) != 16:
        raise RuntimeError(f"{device} computed {total} for a sum that is 16")


def describe(device: torch.device) -> dict[str, object]:
    if device.type == "cpu":
        try:
            return {"device": "cpu", "free_memory": psutil.virtual_memory().available}
        except OSError:  # /proc may show only processes, as with systemd's ProcSubset=pid.
            return {"device": "cpu"}
    return {
        "device": str(device),
        "free_memory": torch.cuda.mem_get_info(device)[0],
        "gpu": str(torch.cuda.get_device_properties(device).uuid),
    }
