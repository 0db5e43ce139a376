"""A rank in a process of ours, which ends with it."""

import contextlib
import faulthandler
import gc
import os
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn

import torch

from ...probe.view.frames import enable_stack_dump
from ...protocol.messages import Identity, Setup
from ...system.overrides import no_dns, variables
from ...system.syscalls import timer_slack
from ...wire.exceptions import exit_status
from .. import exiting
from ..hosting_interface import Hosting, Scope
from ..link import die
from ..runtime import Runtime
from ..startup import environment
from . import seeds

#: For the threads of a rank that exits between steps. Its group fails, and is waiting to hear.
_UNASKED_EXIT_LIMIT = 1.0
_GLOO_SLACK = 0.09
#: The most that the slack may delay a timeout, at which gloo closes its connections one by one.
_MOST_DELAY = 2.0
#: gloo then asks the store for its peers' addresses at once, not one by one. It waits under the
#: store's timeout, which only for our own groups is also the group's.
_IN_BATCHES = "GLOO_ENABLE_STORE_V2_API"


class OwnProcess(Hosting):
    runtime: Runtime

    def agent_lost(self) -> None:
        die()

    def enable_stack_dump(self) -> int:
        return enable_stack_dump(self.runtime.undo)

    def apply_environment(self, identity: Identity, setup: Setup) -> None:
        """With the directory and import path that a spawned rank would have."""
        environment.apply(identity, setup, self.runtime.undo, private=False)
        if identity.cwd:
            os.chdir(identity.cwd)
        sys.path[:] = identity.path

    def around_store_connect(self) -> Scope:
        return no_dns()  # It makes torch warn, which only our own output pipes leave out.

    @contextlib.contextmanager
    def around_connect(self, backend: str, size: int) -> Iterator[None]:
        """gloo's thread wakes every 10 ms for nothing. With slack it wakes mostly for data.

        Closing a connection waits for one such wake-up, but we leave the closing to the kernel.
        """
        with contextlib.ExitStack() as stack:
            if backend == "gloo":
                stack.enter_context(timer_slack(min(_GLOO_SLACK, _MOST_DELAY / size)))
                stack.enter_context(variables({_IN_BATCHES: os.environ.get(_IN_BATCHES, "1")}))
            yield

    def synchronize(self, gpu: torch.device) -> None:
        torch.cuda.synchronize(gpu)

    def has_threads(self) -> bool:
        return bool(exiting.lasting_threads())

    def join_threads(self, limit: float | None) -> list[str]:
        return exiting.join_threads(limit)

    def leave(self) -> None:
        if self.runtime.groups.on_nccl():
            # NCCL destroys no communicator while a graph that has captured it is left. A worker
            # or a module may hold one, and their destructors must come after the exit hooks.
            for each in gc.get_objects():
                if issubclass(type(each), torch.cuda.CUDAGraph):
                    each.reset()
        self.runtime.groups.destroy(exiting=True)

    def run_exit_hooks(self) -> None:
        exiting.run_exit_hooks()


def serve_rank(steps: int, side: int, inherited: exiting.TemplateState) -> NoReturn:
    seeds.reseed()
    faulthandler.enable(all_threads=False)
    hosting = OwnProcess()
    runtime = Runtime(socket.socket(fileno=steps), socket.socket(fileno=side), hosting)
    hosting.runtime = runtime
    try:
        runtime.run()
    except SystemExit as error:  # From a signal handler of the user's, between steps.
        runtime.exit_status = exit_status(error)
        exiting.join_threads(_UNASKED_EXIT_LIMIT)
        exiting.run_exit_hooks()

    def release() -> None:
        runtime.ctx.worker = None
        runtime.ctx.state.clear()

    if runtime.ctx._skips_teardown:
        exiting.exit_at_once(runtime.exit_status, inherited)
    exiting.finalize(runtime.exit_status, inherited, release)
