"""What a job is: what each node was asked to run, and the variables that its ranks get."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..control.engine.printer import OutputPrinter
from ..launchers.hosts.node import NodeDisplay
from ..model.spec import GroupSpec
from ..rank.context import RankContext
from .logs import attempt_folder
from .script import Script


@dataclass(frozen=True)
class NodeTask:
    script: Script
    ranks: int
    env: Mapping[str, str]
    role: str
    #: Its log folder, if its ranks can write there.
    folder: Path | None
    #: By option, the values that hold for the whole job. The coordinating node's are used.
    settings: Mapping[str, object]


class JobDisplay(NodeDisplay, Protocol):
    """Shows a job to its user. The coordinating node's group prints through it too."""

    def begin(self, attempt: int, ranks: Sequence[int]) -> OutputPrinter: ...


@dataclass(frozen=True)
class Job:
    """A script to run, as one node's command was given it."""

    task: NodeTask
    #: Makes the spec, given `world_size` and `env`.
    spec: Callable[..., GroupSpec]
    max_restarts: int
    display: JobDisplay
    #: Those that stop the job, and those that are only passed on to its ranks.
    signals: Collection[int]

    def spec_for(self, tasks: Sequence[NodeTask], attempt: int = 0) -> GroupSpec:
        envs = _rank_variables(tasks, attempt, self.max_restarts)
        return self.spec(world_size=len(envs), env=envs.__getitem__)


def _rank_variables(tasks: Sequence[NodeTask], attempt: int, restarts: int) -> list[dict[str, str]]:
    """By rank, those of torchrun's variables that only the command knows, and `--env`."""
    ranks = [(task, local_rank) for task in tasks for local_rank in range(task.ranks)]
    sizes, seen, envs = Counter(task.role for task, _ in ranks), Counter[str](), []
    for task, local_rank in ranks:
        folder = task.folder and attempt_folder(task.folder, attempt) / str(local_rank)
        values = {
            "ROLE_NAME": task.role,
            "ROLE_RANK": seen[task.role],
            "ROLE_WORLD_SIZE": sizes[task.role],
            "TORCHELASTIC_ERROR_FILE": folder / "error.json" if folder else os.devnull,
            **task.env,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": restarts,
        }
        envs.append({name: str(value) for name, value in values.items()})
        seen[task.role] += 1
    return envs


@dataclass(frozen=True)
class ScriptByNode:
    """As under torchrun, each node has its own command line."""

    scripts: tuple[Script, ...]

    @property
    def __name__(self) -> str:
        return self.scripts[0].__name__

    def __call__(self, ctx: RankContext) -> None:
        self.scripts[int(os.environ["GROUP_RANK"]) if self.scripts[1:] else 0](ctx)
