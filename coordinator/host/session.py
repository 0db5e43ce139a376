"""One group's life on one host, from `Launch` to `Swept`."""

import asyncio
import contextlib
import socket
import traceback
from collections.abc import Coroutine, Iterable
from typing import Any

from ..diagnosis.evidence import RankError
from ..model.errors import Diagnosis
from ..protocol import messages as m
from ..system import network
from ..system.limits import notes_for
from ..wire.auth import listen
from ..wire.channel import Channel
from ..wire.frames import encode
from .children import Children
from .inspect import inspection
from .rank_handles import RankHandle
from .spawn import environment
from .spawn.spawner import ProcessRequest, Spawner
from .spawn.template_pool import HostError, TemplatePool
from .uplink import Uplink


class Session:
    def __init__(
        self,
        group: str,
        channel: Channel,
        children: Children,
        templates: TemplatePool,
        arrivals: list[tuple[str, int, int, Channel]],
    ) -> None:
        self.group = group
        self.uplink = Uplink(channel)
        self._arrivals = arrivals
        self.sweeping: asyncio.Task[None] | None = None
        self._children, self._templates = children, templates
        self._handles: dict[int, RankHandle] = {}
        self._spawner: Spawner | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._attached = asyncio.Event()
        self._hastened = asyncio.Event()
        self._kill_actors = False
        self._oom_kills: int | None = None
        channel.on_message, channel.on_close = self._receive, self.abandon

    def abandon(self) -> None:
        """The coordinator is gone for good."""
        self.uplink.channel.close()
        self.end(m.Kill(0, clean=False))

    def end(self, kill: m.Kill) -> None:
        self.sweeping = self.sweeping or asyncio.create_task(self._sweep(kill))

    def adopt_arrivals(self) -> None:
        """Adopt the hosted ranks that have dialled in, once the seats are known."""
        while self._arrivals and (self._handles or self.sweeping):
            name, rank, pid, channel = self._arrivals.pop(0)
            handle = self._handles.get(rank)
            if (
                self.sweeping
                or channel.closed
                or not handle
                or not handle.hosted
                or name in handle.channels
            ):
                channel.close()
            else:
                handle.adopt(name, channel, pid)
                self._attached.set()

    def _receive(self, message: Any) -> None:
        if self.sweeping:
            if isinstance(message, m.Kill):
                self._hastened.set()
            return
        if type(message) is tuple:
            self._fan_out(message)
            return
        match message:
            case m.Launch():
                self._kill_actors = message.kill_actors
                self._handles = {
                    s.rank: RankHandle(s, self.uplink, self._exited) for s in message.slots
                }
                self.adopt_arrivals()
                self._run(self._heartbeats(min(message.heartbeat / 4, 1.0)))
                self._run(self._launch(message))
            case m.Resume() | m.Count():
                for handle in self._among(getattr(message, "ranks", None)):
                    handle.channels["side"].send(message)
            case m.Inspect():
                self._run(self._inspect(message))
            case m.Kill():
                self.end(message)

    def _among(self, ranks: Iterable[int] | None) -> list[RankHandle]:
        handles = self._handles
        return (
            list(handles.values()) if ranks is None else [handles[r] for r in ranks if r in handles]
        )

    def _fan_out(self, bare: m.AsTuple) -> None:
        step = m.Step._make(bare)
        handles = self._among(step.ranks)
        self.uplink.expect(step.id, len(handles))
        frame = encode(bare) if step.each is None else []
        for handle in handles:
            if step.each is not None:
                frame = encode(tuple(step._replace(payload=step.each[handle.rank], each=None)))
            handle.channels["steps"].send_frame(frame)

    def _run(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, HostError):
            self.uplink.send(error.report)
        elif isinstance(error, Diagnosis):
            self.uplink.send(m.HostFailed(error.kind, str(error)))
        elif error:
            self.uplink.send(failure_of(error))

    async def _launch(self, launch: m.Launch) -> None:
        address, interface = network.choose(launch)
        handles, envs = list(self._handles.values()), environment.for_ranks(launch, interface)
        wanted = [
            ProcessRequest(handle, env)
            for handle, env in zip(handles, envs, strict=True)
            if not handle.hosted
        ]
        self._oom_kills = inspection.oom_kills()
        self._spawner = Spawner(launch, self._children, self._templates, self.uplink)
        store = None
        with contextlib.ExitStack() as closing:
            if launch.host_index == 0:
                listener = closing.enter_context(listen(address)[0])
                store = (address, listener.getsockname()[1])
                wanted.insert(
                    0, ProcessRequest(listener, wanted[0].env if wanted else launch.environ)
                )
            await self._spawner.make(wanted)
        while any(len(handle.channels) < 2 for handle in handles):
            self._attached.clear()
            await self._attached.wait()
        host = socket.gethostname()
        for local_rank, (handle, env) in enumerate(zip(handles, envs, strict=True)):
            had = self._spawner.initial_env.get(handle.rank, {})
            changes = {
                name: env.get(name) for name in {*env, *had} if env.get(name) != had.get(name)
            }
            handle.channels["steps"].send(
                m.Identity(
                    handle.rank,
                    local_rank,
                    launch.world_size,
                    launch.host_index,
                    host,
                    address,
                    interface,
                    changes,
                    launch.cwd,
                    launch.path,
                    handle.hosted,
                    gpu=launch.slots[local_rank].gpu,
                )
            )
        self.uplink.send(m.Launched(host, {handle.rank: handle.pid for handle in handles}, store))

    async def _heartbeats(self, interval: float) -> None:
        while True:
            # A stopped caller is no fault, even when it is a rank.
            watched = [
                handle
                for handle in self._handles.values()
                if handle.alive and handle.hosted != "driver"
            ]
            stopped = tuple(handle.rank for handle in watched if inspection.is_stopped(handle.pid))
            ours = self._spawner.helpers() if self._spawner else {}
            helpers = (f"{ours[pid]} (pid {pid})" for pid in ours if inspection.is_stopped(pid))
            self.uplink.send(m.Heartbeat(stopped, tuple(helpers)))
            await asyncio.sleep(interval)

    async def _inspect(self, request: m.Inspect) -> None:
        handles = [handle for handle in self._handles.values() if handle.pid]
        targets = [handle.target(request.depth) for handle in handles]
        evidence = await inspection.examine(targets, request.depth)
        # Whatever happened before this look must reach the coordinator ahead of it.
        self._children.reap()
        for handle in handles:
            handle.catch_up()
        self.uplink.send(m.Inspected(request.id, evidence))

    def _exited(self, handle: RankHandle, status: int | None) -> None:
        if not self.sweeping:
            notes = inspection.exit_notes(status, self._oom_kills)
            self.uplink.send(m.Exited(handle.rank, status, handle.last_stderr, notes))

    async def _sweep(self, kill: m.Kill) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        doomed = self._kill_actors and not kill.clean
        handles = self._handles.values()
        actors = [handle for handle in handles if doomed and handle.hosted == "actor"]
        if kill.grace:
            await self._terminate(actors, kill.grace)
        if self._spawner:
            self._spawner.close()
        survivors = await asyncio.gather(
            self._children.sweep(spare=self._templates.pids), *map(RankHandle.kill_actor, actors)
        )
        for handle in handles:
            handle.close()
        self.adopt_arrivals()
        self.uplink.send(m.Swept(tuple(pid for some in survivors for pid in some)))

    async def _terminate(self, actors: Iterable[RankHandle], grace: float) -> None:
        ours = [
            handle.pid for handle in self._handles.values() if handle.alive and not handle.hosted
        ]
        ending = asyncio.gather(
            self._children.terminate(ours), *map(RankHandle.terminate_actor, actors)
        )
        waits: list[asyncio.Future[Any]] = [ending, asyncio.create_task(self._hastened.wait())]
        await asyncio.wait(waits, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*waits, return_exceptions=True)


def failure_of(error: BaseException) -> m.HostFailed:
    """The agent's own error. It imports nothing and reads no source: descriptors may be used up."""
    text = str(error)
    places = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    report = RankError(
        type(error).__name__, text, "".join(places) + repr(error), notes=notes_for(text)
    )
    return m.HostFailed("exception", "the agent failed", report)
