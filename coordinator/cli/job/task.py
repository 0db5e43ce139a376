"""What each node was asked to run, and the variables that its ranks get for that."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...rank.context import RankContext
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


def rank_variables(tasks: Sequence[NodeTask], attempt: int, restarts: int) -> list[dict[str, str]]:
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
