"""Whether the ranks agree on what changes collectives, judged before the first one."""

from collections.abc import Mapping

from ..model.errors import FailureKind
from ..model.text import group_ranks, minority, name_ranks, shorten
from .evidence import Verdict

Facts = Mapping[int, Mapping[str, str]]


def objection(phase: str, facts: Facts, share_gpus: bool) -> Verdict | None:
    """Why the start can't go on after this phase, given what the ranks returned from it."""
    if phase == "preflight":
        return disagreement(facts)
    return shared_gpu(facts) if phase == "device" and not share_gpus else None


def disagreement(facts: Facts) -> Verdict | None:
    """The fields whose value differs between ranks. A field that a rank lacks is "unset" there."""
    first = next(iter(facts.values()))
    if all(held == first for held in facts.values()):
        return None
    lines: list[str] = []
    culprits: set[int] = set()
    for field in dict.fromkeys(field for held in facts.values() for field in held):
        subsets = group_ranks({rank: held.get(field, "unset") for rank, held in facts.items()}, str)
        if len(subsets) > 1:
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in subsets.items())
            lines.append(shorten(f"{field} is {sides}"))
            culprits.update(minority(subsets.values()))
    ranks, summary = tuple(sorted(culprits)), f"the ranks disagree: {lines[0]}"
    hint = "Give every rank the same versions and settings. GroupSpec.env reaches all hosts."
    return Verdict(FailureKind.MISMATCH, ranks, summary, tuple(lines[1:10]), (hint,))


def shared_gpu(facts: Facts) -> Verdict | None:
    """Ranks that were given one GPU, which NCCL refuses late and obscurely."""
    gpus = {rank: held["gpu"] for rank, held in facts.items() if held and held.get("gpu")}
    for gpu, ranks in group_ranks(gpus, str).items():
        if len(ranks) > 1:
            summary = f"{name_ranks(ranks)} are on the same GPU, {gpu}"
            hint = "Check CUDA_VISIBLE_DEVICES. For development, share_gpus=True allows this."
            return Verdict(FailureKind.PLACEMENT, tuple(ranks), summary, hints=(hint,))
    return None
