"""A rank: runs steps in order on its main thread, and reports how each one ended."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..model.layout import teams_of
from ..model.spec import BUILT_IN_PHASES
from ..protocol import messages as m
from ..protocol.messages import Action, Done, Failed, Step
from ..wire import frames
from ..wire.channel import hang_up
from ..wire.exceptions import capture
from ..wire.serialization import deserialize
from .context import Communicators, RankContext
from .executor import Executor
from .hosting import exiting
from .observe.comm_tracker import CommTracker
from .observe.observer import Observer, enable_stack_dump
from .peers.messenger import Messenger
from .sender import Sender
from .side_thread import SideThread
from .startup import environment, rendezvous
from .startup.groups import ProcessGroups
from .startup.phases import Phases


def _exit_status(answer: Done | Failed) -> int:
    if isinstance(answer, Done):
        return 0
    return 1 if answer.error.exit_code is None else answer.error.exit_code


class Runtime:
    identity: m.Identity
    store_address: m.Address

    def __init__(self, steps: socket.socket, side: socket.socket, *, worker: object = None) -> None:
        self._send = Sender(steps).send
        self.ctx = RankContext(self._send, worker)
        self.groups = ProcessGroups(self.ctx)
        #: Puts back what the rank changed in its process. For whoever hosts the rank to close.
        self.undo = contextlib.ExitStack()
        #: Called on the side thread when the agent hangs up.
        self.on_lost: Callable[[], None] | None = None
        self.around_phase: Callable[[str], contextlib.AbstractContextManager[Any]] = (
            contextlib.nullcontext
        )
        self._pid = os.getpid()
        self._steps = steps
        steps.setblocking(True)  # Whatever default timeout an import has set.
        self._reader, self._inbox = frames.Reader(), deque[Any]()
        self._side = SideThread(side, self._answer, self._lost, self._fail)
        self._executor = Executor(self.ctx, lambda: self._comms)
        self._resumed = threading.Semaphore(0)
        self._past_worker_phase = threading.Event()
        self._step: int | None = None
        self._messenger: Messenger | None = None
        self._hook: Callable[[RankContext, Step], None] | None = None
        self._built_worker = self._cut_off = False
        #: What a process of ours exits with, once `run` has returned.
        self.exit_status = 0
        self.undo.callback(hang_up, steps)
        self.undo.callback(self._side.stop)

    def run(self) -> None:
        """Returns after the last step, or when the agent hangs up."""
        try:
            self.identity = self._receive()
        except (EOFError, OSError):
            self._side.start(None)
            return
        self._introduce()
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while self._take(Step._make(self._receive())):
                    pass
        except (OSError, ValueError):
            if self._steps.fileno() >= 0:  # Otherwise our host has closed it, and the rank is over.
                raise
        finally:
            self._executor.close()

    def _introduce(self) -> None:
        ctx, identity = self.ctx, self.identity
        ctx.rank, ctx.local_rank, ctx.world_size = identity[:3]
        self._observer = Observer(
            threading.get_ident(),
            self.groups.teams,
            self._busy,
            bool(identity.hosted),
            ctx.rank,
            ctx.world_size,
            self._executor.current_loop,
        )
        self._comms = CommTracker(
            ctx.rank, self.groups.teams, self._observer, bool(identity.hosted)
        )
        self._comms.transfers.install(self.undo)
        self._observer.transfers = self._comms.transfers.counts
        self._observer.graphs.install(self.undo)
        # A caller that holds the GIL stops the coordinator too, so nobody would ask for a dump.
        dump_fd = None if identity.hosted == "driver" else enable_stack_dump(self.undo)
        self._side.start(m.Hello(dump_fd, threading.get_native_id()))

    def _receive(self) -> Any:
        while not self._inbox:
            self._executor.idle_until_readable(self._steps)
            self._inbox.extend(self._reader.read(self._steps.recv_into))
        return self._inbox.popleft()

    def _fail(self, error: BaseException) -> None:
        self._send(Failed(self.identity.rank, None, capture(error)))

    def _take(self, step: Step) -> bool:
        """Run one step. Whether more may follow."""
        if self._cut_off:
            return False
        self._step = step.id
        try:
            answer = self._perform(step)
        except BaseException as error:
            answer = Failed(self.ctx.rank, step.id, capture(error))
        if os.getpid() != self._pid:  # The user's code forked, and the child ran on to here.
            os._exit(_exit_status(answer))
        self._step = None
        if step.action == Action.SCRIPT and type(answer) is Failed:
            self._end_failed_script(answer)
            return False
        self._send(tuple(answer) if type(answer) is Done else answer)
        if type(answer) is Failed:
            # After a fatal error this lasts until the kill. Exiting would only make victims.
            self._resumed.acquire()
            return True
        return step.action not in (Action.SCRIPT, Action.LEAVE)

    def _perform(self, step: Step) -> Done | Failed:
        action, value = step.action, None
        if action == Action.SETUP:
            self._set_up(step.payload)
        if self._hook:
            self._hook(self.ctx, step)
        if Action.CALL <= action <= Action.SHUT:
            return self._executor.call(step)
        if action == Action.PHASE:
            value = self._phase(step)
            self._comms.forget()
        elif action == Action.CLOSE:
            self._executor.close_worker(ours=self._built_worker)
            self._phases.finish_gpu_work()
            value = not self.identity.hosted and bool(exiting.lasting_threads())
        elif action == Action.JOIN:
            self._join_threads(step.payload)
        elif action == Action.SCRIPT:
            self._script(step)
        elif action == Action.LEAVE:
            self._leave(step.payload)
        return Done(self.ctx.rank, step.id, value)

    def _join_threads(self, limit: float) -> None:
        if not self.identity.hosted and (threads := exiting.join_threads(limit)):
            self.ctx._notice(
                f"rank {self.ctx.rank} exits without its thread {', '.join(threads[:3])}, which "
                "outlasted Timeouts.drain. End it in the worker's close(), or make it a daemon"
            )

    def _leave(self, limit: float) -> None:
        ours = not self.identity.hosted
        if self._messenger:  # Or a slow exit would keep dialling peers that have gone.
            self._messenger.close()
        self._join_threads(limit / 2)  # Those that the last messages have started.
        self.groups.leaving = True
        self.groups.destroy(exiting=ours)
        if ours:
            exiting.run_exit_hooks()

    def _set_up(self, setup: m.Setup) -> None:
        ctx, identity, settings = self.ctx, self.identity, setup.settings
        self.store_address = setup.store
        environment.apply(identity, setup, self.undo)
        sizes = settings.tensor_parallel, settings.pipeline_parallel, settings.data_parallel
        teams = {"world": tuple(range(ctx.world_size)), **teams_of(ctx.rank, *sizes)}
        for name, ranks in teams.items():
            setattr(ctx, name, Communicators(name, ranks, ctx.rank))
        self.groups.configure(
            name=settings.group,
            private=settings.process_group == "private",
            timeout=settings.collective_timeout,
            interface=identity.interface,
            meet_first=setup.any_hosted,
        )

        def listen() -> m.Address:
            return asyncio.run_coroutine_threadsafe(messenger.listen(), self._side.loop).result()

        self._phases = phases = Phases(ctx, identity, setup, self.groups, self.undo, listen)
        self._messenger = messenger = Messenger(
            self._side.loop,
            identity,
            settings,
            lookup=phases.lookup,
            resolve=self._resolve_for_peer,
            enter_thread=phases.enter_thread,
            fail=self._fail,
        )
        ctx.peers = messenger.peers
        self.undo.callback(phases.forget_store)
        self.undo.callback(self._past_worker_phase.set)
        self.undo.callback(messenger.close)
        self._hook = settings.hook and deserialize(settings.hook)

    def _phase(self, step: Step) -> object:
        value = None
        if step.name in BUILT_IN_PHASES:
            with self.around_phase(step.name):
                value = getattr(self._phases, step.name)()
        if step.name == "custom_all_reduce":
            self._observer.issued()  # Notes each group's count before the recorder overwrites it.
        if step.payload is not None:
            result = deserialize(step.payload)(self.ctx)
            if step.name == "worker":
                # A worker that merely defines __await__ is not waiting to be built.
                built = self._executor.finish(result) if asyncio.iscoroutine(result) else result
                self.ctx.worker, self._built_worker = built, True
            else:
                self._executor.finish(result)
        if step.name == "worker":
            self._past_worker_phase.set()
        return value

    def _resolve_for_peer(self, target: Any) -> Callable[..., Any]:
        """A faster rank may message our worker before it is built. The phase has a deadline."""
        unbuilt = isinstance(target, str) and self.ctx.worker is None
        if unbuilt and not self._past_worker_phase.wait(3):
            self.ctx._notice(f"a message for {target!r} waits until this rank's worker is built")
            self._past_worker_phase.wait()
        return self._executor.resolve(target)

    def _script(self, step: Step) -> None:
        os.environ[rendezvous.AGENT_STORE] = "True"  # As torchrun spells it.
        try:
            self._executor.finish(deserialize(step.payload)(self.ctx))
        except SystemExit as error:
            if error.code not in (None, 0):
                raise
        exiting.join_threads(None)
        exiting.run_exit_hooks()

    def _end_failed_script(self, failed: Failed) -> None:
        """As under `python`: its files and exit hooks get their turn, within the grace."""
        # The abort's SIGTERM is for scripts that still run. This one's handler must not see it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._send(failed)
        self.exit_status = _exit_status(failed)
        exiting.join_threads(None)
        exiting.run_exit_hooks()

    # On the side thread

    def _busy(self) -> bool:
        return bool(self._messenger and self._messenger.busy())

    def _answer(self, message: m.Inspect | m.Count | m.Resume) -> object:
        if isinstance(message, m.Inspect):
            return m.Viewed(message.id, self._observer.look(self._step, message.depth))
        if isinstance(message, m.Count):
            assert self._messenger
            return m.Counted(self.ctx.rank, message.id, self._messenger.counters())
        self._resumed.release()
        return None

    def _lost(self) -> None:
        self._cut_off = True
        self._resumed.release()
        if self.on_lost:
            self.on_lost()
