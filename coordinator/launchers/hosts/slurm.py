"""What Slurm's variables say: the step that this process is a task of, and its nodes' names."""

import itertools
import os
import re
from typing import NamedTuple

_ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[(\d{1,6}(?:-\d{1,6})?(?:,\d{1,6}(?:-\d{1,6})?)*)\]")
#: Below the ports that the kernel hands out.
_FIRST_PORT, _PORTS = 20000, 10000
_MOST_NODES = 100_000


class SlurmStep(NamedTuple):
    """One `srun`."""

    job: str
    number: int
    nodes: tuple[str, ...]
    tasks: int
    #: Of this node.
    place: int

    @property
    def port(self) -> int:
        """It differs between jobs that share a node, and between the steps of one."""
        return _FIRST_PORT + (int(self.job) + 997 * self.number) % _PORTS

    def __str__(self) -> str:
        return f"{self.job}.{self.number}"


def own_name() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def current_step() -> SlurmStep | None:
    """None outside Slurm, and in a batch script itself."""
    job, number, tasks = (
        os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "STEP_NUM_TASKS")
    )
    nodes = _expand(os.environ.get("SLURM_STEP_NODELIST", ""))
    if not (job.isdecimal() and number.isdecimal() and tasks.isdecimal() and own_name() in nodes):
        return None
    return SlurmStep(job, int(number), tuple(nodes), int(tasks), nodes.index(str(own_name())))


def other_nodes(count: int) -> list[str]:
    """Empty unless this process is one of a step or job that has `count` nodes."""
    names = _expand(
        os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    )
    others = [name for name in names if name != own_name()]
    return others if len(others) + 1 == len(names) == count else []


def _expand(listed: str) -> list[str]:
    expanded = (map("".join, itertools.product(*_parts(each))) for each in _ENTRY.findall(listed))
    return list(itertools.islice(itertools.chain.from_iterable(expanded), _MOST_NODES))


def _parts(entry: str) -> list[list[str]]:
    """`gpu[08-09,12]` has the parts `gpu`, then one of `08`, `09` and `12`, and then nothing."""
    return [_numbers(part) if at % 2 else [part] for at, part in enumerate(_RANGES.split(entry))]


def _numbers(ranges: str) -> list[str]:
    ends = (each.split("-") for each in ranges.split(","))
    return [str(n).zfill(len(end[0])) for end in ends for n in range(int(end[0]), int(end[-1]) + 1)]
