"""A script's rank in a new interpreter, in which it is the script that first imports torch."""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ...diagnosis.evidence import Counters
from ...system import processes
from ..context import RankContext
from ..link import AgentLink
from ..observe.frames import enable_stack_dump
from ..observe.observer import Observer
from ..record.notices import open_log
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


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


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
    link = AgentLink(steps, side, _die, lambda: Counters({}, {}))
    link.step = step
    ctx = RankContext(link.send)
    ctx.rank, ctx.local_rank, ctx.world_size = identity[:3]
    log = open_log(ctx, _undo)
    if setup.settings.spec.record:  # Without torch it issues nothing, and the log says just that.
        ctx._log = log
        log.start()

    def hook_torch() -> None:
        from .. import torch_hooks
        from ..startup.rendezvous import tell_stores_apart

        tell_stores_apart(setup, identity, _undo)
        torch_hooks.install(ctx, identity, setup, log, _undo)

    link.start(ctx.rank, Observer(log, bool, (), lambda: None).view, enable_stack_dump(_undo), log)
    if "torch" in sys.modules:  # A site's start-up file has imported it.
        hook_torch()
    else:
        sys.meta_path.insert(0, _AfterTorch(hook_torch))
    sys.exit(run_script(handover.program.run, ctx, link, handover.state))
