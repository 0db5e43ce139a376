"""A script's rank in a new interpreter, in which it is the script that first imports torch."""

import contextlib
import faulthandler
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ...diagnosis.evidence import Counters
from ...probe.probe import Probe
from ...probe.view.frames import enable_stack_dump
from ...probe.view.viewer import Viewer
from ...system import processes
from ..context import RankContext
from ..link import AgentLink, die
from .exec_calls import Handover
from .step import run_script

#: Open for as long as the process lives.
_undo = contextlib.ExitStack()


class _AfterTorch:
    """A finder that calls `then` as the last part of `import torch`."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then()

        loader.exec_module = exec_module


def main(descriptor: str, *_: str) -> NoReturn:
    with open(int(descriptor), "rb") as file:
        handover: Handover = pickle.load(file)
    identity, setup, step = handover.state
    processes.set_name(f"coord-rank{identity.rank}")
    processes.die_with(handover.agent)
    faulthandler.enable(all_threads=False)
    sys.path += [entry for entry in identity.path if entry not in sys.path]
    steps, side = (socket.socket(fileno=each) for each in handover.descriptors)
    for each in (steps, side):
        each.set_inheritable(False)
    link = AgentLink(steps, side, die, lambda: Counters({}, {}))
    link.step = step
    ctx = RankContext(link.send)
    ctx.rank, ctx.local_rank = identity.rank, identity.local_rank
    ctx.world_size = identity.world_size
    ctx._probe = probe = Probe(ctx.rank, ctx.world_size, ctx._notice, _undo)
    if setup.settings.spec.record:  # Without torch it issues nothing, and the log says just that.
        probe.log.start()

    def hook_torch() -> None:
        from .. import torch_hooks

        torch_hooks.install(ctx, identity, setup, _undo, is_hosted=False)

    viewer = Viewer(probe.log)
    link.start(probe, enable_stack_dump(_undo), lambda depth: viewer.view(link.step, depth))
    if "torch" in sys.modules:  # A site's start-up file has imported it.
        hook_torch()
    else:
        sys.meta_path.insert(0, _AfterTorch(hook_torch))
    sys.exit(run_script(handover.program.run, ctx, link, handover.state))
