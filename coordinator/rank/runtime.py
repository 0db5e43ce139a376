"""A rank: runs steps in order on its main thread, and reports how each one ended."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ..diagnosis.evidence import Counters, Failed, RankView
from ..diagnosis.questions import Depth
from ..model.layout import teams_of
from ..probe.probe import Probe
from ..probe.view.viewer import Viewer
from ..protocol import messages as m
from ..protocol.messages import Action, Done, Step
from ..system import log
from ..system.executors import on_loop_error
from ..wire import frames
from ..wire.channel import hang_up
from ..wire.exceptions import capture
from ..wire.serialization import deserialize
from . import torch_hooks
from .context import Communicators, RankContext
from .deferred import DeferredCalls, LateAnswer
from .executor import StepExecutor
from .hosting_interface import Hosting
from .keep.client import KeepClient
from .link import AgentLink
from .peers.api import Peers
from .peers.messages import LocalEnd
from .peers.messenger import Messenger
from .script.exec_calls import RankState
from .script.step import run_script
from .startup.groups import ProcessGroups
from .startup.phases import Phases
from .startup.rendezvous import AGENT_STORE
from .summaries import summaries_of
from .workload import Workload


def _exit_status(answer: Done | Failed | LateAnswer) -> int:
    return answer.error.exit_status if isinstance(answer, Failed) else 0


class Runtime:
    identity: m.Identity

    def __init__(
        self, steps: socket.socket, side: socket.socket, hosting: Hosting, worker: object = None
    ) -> None:
        self._hosting = hosting
        self._link = link = AgentLink(steps, side, hosting.agent_lost, self._counters)
        self._send = link.send
        self.ctx = RankContext(self._send, worker)
        self.groups = ProcessGroups(self.ctx, hosting)
        #: Puts back what the rank changed in its process. For whoever hosts the rank to close.
        self.undo = contextlib.ExitStack()
        self._pid = os.getpid()
        self._steps = steps
        self._reader, self._inbox = frames.Reader(), deque[Any]()
        self._side = link.side
        on_loop_error(self._side.loop, self._fail)
        self._executor = StepExecutor(self.ctx, lambda: self._summaries)
        self._deferred = DeferredCalls(self._send)
        self._messenger: Messenger | None = None
        self._hook: Callable[[RankContext, Step], None] | None = None
        #: What a process of ours exits with, once `run` has returned.
        self.exit_status = 0
        self.undo.callback(hang_up, steps)
        self.undo.callback(self._side.stop)

    @property
    def is_in_a_step(self) -> bool:
        return self._link.step is not None

    def run(self) -> None:
        """Returns after the last step, or when the agent hangs up."""
        try:
            self.identity = self._receive()
        except (EOFError, OSError):
            self._side.start(None, lambda message: None)
            return
        self._start_observing()
        try:
            with contextlib.suppress(EOFError, ConnectionError):  # The agent has hung up.
                while self._run_step(Step._make(self._receive())):
                    pass
        except (OSError, ValueError):
            if self._steps.fileno() >= 0:  # Otherwise our host has closed it, and the rank is over.
                raise
        finally:
            self._executor.close()

    def _start_observing(self) -> None:
        ctx, identity, hosting = self.ctx, self.identity, self._hosting
        ctx.rank, ctx.local_rank = identity.rank, identity.local_rank
        ctx.world_size = identity.world_size
        ctx._probe = probe = Probe(ctx.rank, ctx.world_size, ctx._notice, self.undo)
        loop = self._executor.current_loop
        self._viewer = Viewer(probe.log, self._busy, hosting.other_threads(), loop)
        self._link.start(probe, hosting.enable_stack_dump(), self._view)

    def _receive(self) -> Any:
        while not self._inbox:
            self._executor.idle_until_readable(self._steps)
            self._inbox.extend(self._reader.read(self._steps.recv_into))
        return self._inbox.popleft()

    def _fail(self, error: BaseException) -> None:
        self._send(Failed(self.identity.rank, None, capture(error)))

    def _run_step(self, step: Step) -> bool:
        """Whether more may follow."""
        link = self._link
        if link.is_lost:
            return False
        link.step = step.id
        if step.action == Action.SCRIPT:
            state = RankState(self.identity, self._setup, step.id)
            self.exit_status = run_script(partial(self._run_script, step), self.ctx, link, state)
            return False
        try:
            if is_setup := step.action == Action.SETUP:
                self._set_up(step.payload)
            self._begin(step)
            answer = Done(self.ctx.rank, step.id) if is_setup else self._workload.run(step)
        except BaseException as error:
            answer = Failed(self.ctx.rank, step.id, capture(error))
        if os.getpid() != self._pid:  # The user's code forked, and the child ran on to here.
            os._exit(_exit_status(answer))
        link.step = None
        if isinstance(answer, Done):
            self._send(tuple(answer))
            return step.action not in m.LAST_ACTIONS
        if isinstance(answer, LateAnswer):
            self._deferred.add(self.ctx.rank, step.id, answer)
            return True
        log.debug("step failed", step=step.id, error=answer.error.type)
        self._send(answer)
        # After a fatal error this lasts until the kill. Exiting would only make victims.
        link.wait_until_resumed()
        return True

    def _begin(self, step: Step) -> None:
        log.debug("step began", step=step.id, name=step.name)
        if self._hook:
            self._hook(self.ctx, step)

    def _run_script(self, step: Step) -> None:
        self._begin(step)
        os.environ[AGENT_STORE] = "True"  # As torchrun spells it.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        self._executor.finish(deserialize(step.payload)(self.ctx))

    def _set_up(self, setup: m.Setup) -> None:
        ctx, identity, settings, spec = self.ctx, self.identity, setup.settings, setup.settings.spec
        self._setup = setup
        self._hosting.apply_environment(identity, setup)
        sizes = spec.tensor_parallel, spec.pipeline_parallel, spec.data_parallel
        teams = {"world": tuple(range(ctx.world_size)), **teams_of(ctx.rank, *sizes)}
        for name, ranks in teams.items():
            setattr(ctx, name, Communicators(name, ranks, ctx.rank))
        is_hosted = self._hosting.is_hosted
        rerouted = torch_hooks.install(ctx, identity, setup, self.undo, is_hosted=is_hosted)
        self._summaries = summaries_of(ctx._probe)
        self.groups.configure(setup, identity.interface, rerouted)

        def listen() -> m.Address:
            return asyncio.run_coroutine_threadsafe(messenger.listen(), self._side.loop).result()

        phases = Phases(ctx, identity, setup, self._hosting, self.groups, self.undo, listen)
        resolve, loop = self._executor.resolve_for_peer, self._side.loop
        local = LocalEnd(
            loop, identity, settings, phases.lookup, resolve, phases.enter_thread, self._fail
        )
        self._messenger = messenger = Messenger(local)
        ctx.peers = Peers(messenger, ctx.world_size)
        self.undo.callback(phases.forget_store)
        self.undo.callback(self._executor.past_worker_phase.set)
        self.undo.callback(messenger.close)
        if settings.scope:
            started = self._executor.past_worker_phase.is_set
            ctx._keep = KeepClient(ctx, settings, identity.host_index, started).keep
        self._hook = settings.hook and deserialize(settings.hook)
        self._workload = Workload(ctx, self._hosting, self._executor, phases, messenger)

    # On the side thread

    def _busy(self) -> bool:
        return bool(self._messenger and self._messenger.busy())

    def _counters(self) -> Counters:
        return self._messenger.counters() if self._messenger else Counters({}, {})

    def _view(self, depth: Depth) -> RankView:
        step, deferred = self._link.step, self._deferred.oldest()
        view = self._viewer.view(step, depth)
        if step is None and deferred is not None:
            view = view._replace(work=deferred, deferred=True)
        return view._replace(uses_messages=bool(self._messenger and self._messenger.was_used()))
