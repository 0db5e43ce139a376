"""Picks the launcher that a command's options ask for."""

from collections.abc import Sequence

from ..launchers.base import Launcher
from ..launchers.local import Local
from ..launchers.ray import Ray
from ..model.errors import SpecError


def choose_launcher(
    ray: str | None, ranks_per_node: int | None, preload: Sequence[str] = ()
) -> Launcher:
    if ray is None:
        if ranks_per_node is not None:
            raise SpecError("--ranks-per-node needs --ray")
        return Local(preload=preload)
    return Ray(ray, ranks_per_node=ranks_per_node, preload=preload)
