"""How many nodes and ranks the options of `coordinator run` ask for."""

import os
import subprocess
import sys

from ...model.errors import SpecError
from ...model.spec import MAX_RANKS, check_count


def read_count(option: str, text: str, low: int = 1, high: int = MAX_RANKS) -> int:
    text = text.strip()
    check_count(option, int(text) if text.isdecimal() and len(text) < 10 else text, low, high)
    return int(text)


def count_nodes(text: str) -> tuple[int, int]:
    """The fewest and the most."""
    counts = [read_count("--nnodes", part) for part in text.split(":", 1)]
    if counts[0] > counts[-1]:
        raise SpecError(f"--nnodes is {text}, but MIN:MAX has the smaller number first")
    return counts[0], counts[-1]


def count_ranks(
    ranks: int | None, per_node: str | None, nnodes: str | None, *, on_ray: bool
) -> tuple[int, int | None]:
    """The ranks that this command starts; and with Ray those on each node, if the options say."""
    if ranks is not None:
        check_count("-n", ranks)
    least, nodes = count_nodes("1" if nnodes is None else nnodes)
    if least != nodes and (on_ray or ranks is not None):
        fixed = "--ray" if on_ray else "-n"
        raise SpecError(f"with {fixed}, --nnodes must be one number, not the range {nnodes}")
    each = None if per_node is None else count_per_node(per_node, on_ray=on_ray)
    if ranks is None:
        ranks = (each or 1) * nodes
    if nnodes is None and on_ray:
        return ranks, each
    if ranks != (each or ranks // nodes) * nodes:
        raise SpecError(f"-n is {ranks}, which is not --nnodes ({nodes}) times --nproc-per-node")
    return (ranks, ranks // nodes) if on_ray else (ranks // nodes, None)


def count_per_node(text: str, *, on_ray: bool = False) -> int:
    if text not in ("auto", "cpu", "gpu"):
        return read_count("--nproc-per-node", text)
    if on_ray:
        raise SpecError(f"--nproc-per-node {text} counts this host's devices; with --ray, give N")
    gpus = 0 if text == "cpu" else _count_gpus()
    if text == "gpu" and not gpus:
        raise SpecError("--nproc-per-node is gpu, but torch sees no GPU on this host")
    return gpus or len(os.sched_getaffinity(0))


def _count_gpus() -> int:
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        return int(subprocess.check_output(ask, timeout=300).split()[-1])
    except subprocess.SubprocessError as error:
        raise SpecError(f"torch could not count this host's GPUs: {error}") from None
