"""What ranks must agree on. Anything that can differ harmlessly is left out."""

import os
import sys

import torch

from ...model.version import VERSION

#: Each changes what a rank sends or expects in a collective. With its default, where it has one.
_EVERYWHERE = {
    "TORCH_DIST_INIT_BARRIER": "0",
    "GLOO_DEVICE_TRANSPORT": "TCP",
    "TORCH_GLOO_LAZY_INIT": "0",
}
_WITH_NCCL = {
    **dict.fromkeys(("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_BUFFSIZE"), "unset"),
    **dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"), "0"),
}


def gather(device_kind: str) -> dict[str, str]:
    facts = {
        "the Python version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "the torch version": str(torch.__version__).partition("+")[0],
        "the rank-coordinator version": VERSION,
        "the device kind": device_kind,
    }
    variables = dict(_EVERYWHERE)
    if device_kind == "cuda" and torch.cuda.is_available():
        facts["the NCCL version"] = ".".join(map(str, torch.cuda.nccl.version()))
        variables.update(_WITH_NCCL)
    facts.update({name: os.environ.get(name) or value for name, value in variables.items()})
    # DETAIL wraps every collective in one more; INFO only logs.
    detail = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    facts["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL" if detail else "not DETAIL"
    return facts
