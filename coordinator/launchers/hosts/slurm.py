"""The names of a Slurm job's nodes, by which one that never joins can be named."""

import itertools
import os
import re

_ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[(\d{1,6}(?:-\d{1,6})?(?:,\d{1,6}(?:-\d{1,6})?)*)\]")


def own_name() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def other_nodes(count: int) -> list[str]:
    """Empty unless this process is one of a step or job that has `count` nodes."""
    listed = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    expanded = (map("".join, itertools.product(*_parts(each))) for each in _ENTRY.findall(listed))
    names = list(itertools.islice(itertools.chain.from_iterable(expanded), count + 1))
    others = [name for name in names if name != own_name()]
    return others if len(others) + 1 == len(names) == count else []


def _parts(entry: str) -> list[list[str]]:
    """`gpu[08-09,12]` has the parts `gpu`, then one of `08`, `09` and `12`, and then nothing."""
    return [_numbers(part) if at % 2 else [part] for at, part in enumerate(_RANGES.split(entry))]


def _numbers(ranges: str) -> list[str]:
    ends = (each.split("-") for each in ranges.split(","))
    return [str(n).zfill(len(end[0])) for end in ends for n in range(int(end[0]), int(end[-1]) + 1)]
