"""Gives ranks the user's script, as vLLM's own workers have it. It may register classes."""

import sys
from functools import partial
from multiprocessing import spawn
from typing import Any

from ..model.spec import Phase
from ..rank.context import RankContext

_NEEDED = ("sys_argv", "init_main_from_name", "init_main_from_path")


def _import_script(data: dict[str, Any], ctx: RankContext) -> None:
    spawn.prepare(data)


def script_phases() -> list[Phase]:
    """None unless this engine was spawned: only then is the script known to be safe to import."""
    if getattr(sys.modules["__main__"], "__name__", None) != "__mp_main__":
        return []
    data = {key: value for key, value in spawn.get_preparation_data("").items() if key in _NEEDED}
    return [Phase("import_script", partial(_import_script, data), before="worker")]
