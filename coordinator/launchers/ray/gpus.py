"""Which of a node's GPUs its ranks see. No I/O.

ROCm reads HIP_VISIBLE_DEVICES in preference to CUDA_VISIBLE_DEVICES. Both index the GPUs that
ROCR_VISIBLE_DEVICES has left, as Ray's ids do, so that one is never changed.
"""

from collections.abc import Iterable, Mapping

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def restrict(environ: Mapping[str, str], gpus: Iterable[str]) -> dict[str, str]:
    """`environ`, changed so that a process sees exactly these GPUs, each once and in this order."""
    # With only ROCR_VISIBLE_DEVICES beside it, torch does not count by CUDA_VISIBLE_DEVICES.
    names = (_CUDA, _HIP) if _HIP in environ or _ROCR in environ else (_CUDA,)
    return {**environ, **dict.fromkeys(names, ",".join(dict.fromkeys(gpus)))}


def deciding_variable(environ: Mapping[str, str]) -> str:
    return _HIP if _HIP in environ else _CUDA


def index_of(gpu: str, visible: str | None) -> int | None:
    """Where a process with this value of the deciding variable finds `gpu`, if it does."""
    if visible is None:
        return int(gpu) if gpu.isdecimal() else None
    entries = [entry.strip() for entry in visible.split(",")]
    return entries.index(gpu) if gpu in entries else None
