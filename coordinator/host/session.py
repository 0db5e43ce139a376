"""One group's life on one host, from `Launch` to `Swept`."""

import asyncio
import contextlib
import os
import socket
import traceback
from collections.abc import Coroutine, Iterable
from typing import Any, NamedTuple

from ..diagnosis.evidence import Exited, Failed, HostFailed, RankError
from ..diagnosis.questions import Depth, Inspect, Inspected
from ..model.errors import Diagnosis
from ..observer.examine import exit_notes, is_stopped
from ..observer.observer import Observer
from ..protocol import messages as m
from ..system import cgroup, log, network
from ..system.limits import notes_for
from ..wire.auth import listen
from ..wire.channel import Channel
from ..wire.frames import encode
from ..wire.queries import serve_queries
from . import environment
from .children import Children
from .grace import Grace
from .queries import QueryRelay
from .rank_handles import ChildRank, RankHandle, handle_class
from .spawn.spawner import ProcessRequest, Spawner
from .spawn.template_pool import HostError, TemplatePool
from .terminal import Terminal
from .uplink import Uplink

#: Hosted ranks that have dialled in: the channel's name, the rank, its pid and the channel.
Arrivals = list[tuple[str, int, int, Channel]]


class NodeConsole(NamedTuple):
    """The command that started this agent, on a node that has joined another's group."""

    channel: Channel
    #: Fields of `Launch` that are the node's own, such as its variables. They never leave it.
    launch_fields: dict[str, Any]


class Session:
    def __init__(
        self,
        group: str,
        channel: Channel,
        children: Children,
        pool: TemplatePool,
        early: Arrivals,
        node: NodeConsole | None,
    ) -> None:
        self.group = group
        self.uplink = Uplink(channel, node and node.channel)
        self._local_fields = node.launch_fields if node else {}
        self._terminal = Terminal()
        self._grace_seconds = 0.0
        self._has_store = False
        self._arrivals = early
        self.sweeping: asyncio.Task[None] | None = None
        self._children, self._templates = children, pool
        self._handles: dict[int, RankHandle] = {}
        self._observer, self._joined = Observer(self._handles), bool(node)
        self._queries = QueryRelay(group, self.uplink, self._observer)
        self.grace = Grace(self._handles, self.uplink, self._observer)
        self._spawner: Spawner | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._attached = asyncio.Event()
        self._beating: asyncio.Task[None] | None = None
        self._oom_kills: int | None = None
        channel.on_message, channel.on_close = self.receive, self.abandon

    def abandon(self) -> None:
        """The coordinator is gone for good. Where a node's command lives on, ranks get a grace."""
        self.uplink.channel.close()
        self.end(m.Kill(self._grace_seconds if self._local_fields else 0, clean=False))

    def end(self, kill: m.Kill) -> None:
        self.sweeping = self.sweeping or asyncio.create_task(self._sweep(kill))

    def adopt_arrivals(self) -> None:
        """Adopt the hosted ranks that have dialled in, once the slots are known."""
        while self._arrivals and (self._handles or self.sweeping):
            name, rank, pid, channel = self._arrivals.pop(0)
            if self.sweeping or channel.closed or not (handle := self._handles.get(rank)):
                channel.close()
            else:
                handle.adopt(name, channel, pid)
                self._attached.set()

    def receive(self, message: Any) -> None:
        if self.sweeping:
            if isinstance(message, m.Kill):
                self.grace.cut_short()
            return
        if type(message) is tuple:
            self._fan_out(message)
            return
        match message:
            case m.Launch():
                message, self._grace_seconds = message._replace(**self._local_fields), message.grace
                self._set_up(message)
                self.adopt_arrivals()
                self._beating = self._run(self._heartbeats(min(message.heartbeat / 4, 1.0)))
                self._run(self._launch(message))
                role: str = "node" if self._joined else "agent"
                self._run(serve_queries(role, self.group, self._queries.answer))
            case m.Resume() | m.Count():
                for handle in self._among(getattr(message, "ranks", None)):
                    handle.channels["side"].send(message)
            case Inspect():
                self._run(self._inspect(message))
            case m.QueryAnswer():
                self._queries.hear(message)
            case m.Forward() if self.grace.runs_script:
                self._run(self.grace.forward(message.signal))
            case m.Stop() if self.grace.runs_script:
                self.grace.note_stop(message.signal)
                self._run(self.grace.warn_of_stop(message.signal))
            case m.Kill():
                self.end(message)

    def _set_up(self, launch: m.Launch) -> None:
        os.environ[log.VARIABLE] = (launch.environ | launch.slots[0].env).get(log.VARIABLE, "")
        log.write = lambda line: self.uplink.output(None, "stderr", f"{line}\n".encode())
        self._queries.world_size, self._has_store = launch.world_size, launch.host_index == 0
        for slot in launch.slots:
            make = handle_class(slot.location, kill_actors=launch.kill_actors)
            self._handles[slot.rank] = make(slot.rank, self.uplink, self._children, self)

    def _among(self, ranks: Iterable[int] | None) -> list[RankHandle]:
        chosen = self._handles if ranks is None else ranks
        return [self._handles[rank] for rank in chosen if rank in self._handles]

    def _fan_out(self, as_tuple: m.AsTuple) -> None:
        step = m.Step._make(as_tuple)
        if step.action == m.Action.SCRIPT:
            self.grace.script_step = step.id
        handles = self._among(step.ranks)
        self.uplink.expect(step, len(handles))
        frame = encode(as_tuple) if step.each is None else []
        for handle in handles:
            if step.each is not None:
                frame = encode(tuple(step._replace(payload=step.each[handle.rank], each=None)))
            handle.channels["steps"].send_frame(frame)

    def _run(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, HostError):
            self.uplink.send(error.report)
        elif isinstance(error, Diagnosis):
            self.uplink.send(HostFailed(error.kind, str(error)))
        elif error:
            self.uplink.send(failure_of(error))

    async def _launch(self, launch: m.Launch) -> None:
        variables = launch.environ | launch.slots[0].env
        address, interface = network.choose(launch.address, launch.interface, variables)
        log.debug("launching", group=self.group, address=address, interface=interface)
        handles, for_process = list(self._handles.values()), environment.for_process(launch)
        envs = {h: environment.for_rank(launch, interface, at) for at, h in enumerate(handles)}
        ours = [handle for handle in handles if isinstance(handle, ChildRank)]
        envs |= {handle: for_process | envs[handle] for handle in ours}
        wanted = [ProcessRequest(handle, envs[handle]) for handle in ours]
        self._oom_kills = cgroup.oom_kills()
        self._spawner = Spawner(launch, self._children, self._templates, self.uplink)
        store = None
        with contextlib.ExitStack() as closing:
            if launch.host_index == 0:
                listener = closing.enter_context(self._listen_for_store(launch, address))
                store = (address, listener.getsockname()[1])
                store_env = wanted[0].env if wanted else launch.environ
                wanted.insert(0, ProcessRequest(listener, store_env))
            await self._spawner.make(wanted)
        while any(len(handle.channels) < 2 for handle in handles):
            self._attached.clear()
            await self._attached.wait()
        host = socket.gethostname()
        for local_rank, (handle, env) in enumerate(envs.items()):
            had = handle.initial_env
            names = (name for name in {*env, *had} if env.get(name) != had.get(name))
            identity = m.Identity(
                rank=handle.rank,
                local_rank=local_rank,
                world_size=launch.world_size,
                host_index=launch.host_index,
                host=host,
                address=address,
                interface=interface,
                environ={name: env.get(name) for name in names},
                cwd=launch.cwd,
                path=launch.path,
                gpu=launch.slots[local_rank].gpu,
                master_port=launch.master_port,
                master_hosts=launch.master_hosts,
            )
            handle.channels["steps"].send(identity)
        self.uplink.send(m.Launched(host, {handle.rank: handle.pid for handle in handles}, store))

    def _listen_for_store(self, launch: m.Launch, address: str) -> socket.socket:
        """With several hosts, the port that the user named is the one at which nodes join."""
        if launch.master_port and launch.node is None:
            try:
                return listen(address, launch.master_port)[0]
            except OSError as error:
                why = f"port {launch.master_port} can't be used ({os.strerror(error.errno or 0)})"
                self.uplink.send(m.Notice(None, f"{why}, so MASTER_PORT is another"))
        return listen(address)[0]

    async def _heartbeats(self, interval: float) -> None:
        while True:
            stopped = tuple(
                r for r, each in self._handles.items() if each.alive and each.is_stopped()
            )
            ours = self._spawner.helpers() if self._spawner else {}
            helpers = (f"{ours[pid]} (pid {pid})" for pid in ours if is_stopped(pid))
            self.uplink.send(m.Heartbeat(stopped, tuple(helpers)))
            await asyncio.sleep(interval)

    async def _inspect(self, request: Inspect) -> None:
        spared = [rank for rank, handle in self._handles.items() if self.grace.spares(handle)]
        evidence = await self._observer.examine(request, spared=spared)
        if request.depth > Depth.TOTALS:
            # Whatever happened before this look must reach the coordinator ahead of it.
            self._children.reap()
            for seen in evidence:
                handle = self._handles[seen.rank]
                handle.memory = seen.memory or handle.memory
                handle.last_seen = seen if request.depth == Depth.FULL else handle.last_seen
                handle.catch_up()
        self.uplink.send(Inspected(request.id, evidence))

    def rank_failed(self, failed: Failed) -> None:
        self.grace.note_failure(failed)
        self.uplink.send(failed)

    def rank_exited(self, handle: RankHandle) -> None:
        status = handle.status
        log.debug("rank exited", rank=handle.rank, status=status)
        if not self.sweeping:
            notes = exit_notes(status, self._oom_kills)
            self.uplink.send(Exited(handle.rank, status, handle.last_stderr, notes, handle.memory))
            step, handles = self.grace.script_step, self._handles.values()
            ended = all(h.status == 0 or (not h.alive and h.last_done == step) for h in handles)
            if ended and self.grace.runs_script and not self._has_store:
                self.uplink.script_ended()

    async def _cancel_tasks(self, *, but: asyncio.Task[None] | None = None) -> None:
        tasks = self._tasks - {but}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _sweep(self, kill: m.Kill) -> None:
        # Heartbeats go on to the end: a host that falls silent is taken for lost, and killed.
        await self._cancel_tasks(but=self._beating)
        log.debug("killing", grace=kill.grace, clean=kill.clean)
        handles = self._handles.values()
        endings = await self.grace.run(kill) if kill.grace else ()
        if self._spawner:
            self._spawner.close()
        kills = [] if kill.clean else [handle.kill() for handle in handles]
        left = await asyncio.gather(self._children.sweep(spare=self._templates.pids), *kills)
        survivors = tuple(pid for some in left for pid in some)
        log.debug("swept", survivors=survivors)
        if any(handle.at_prompt is not None for handle in handles):
            self._terminal.restore()
        await self._cancel_tasks()
        for handle in handles:
            handle.close()
        self.adopt_arrivals()
        self.uplink.swept(m.Swept(survivors, endings))


def failure_of(error: BaseException) -> HostFailed:
    """The agent's own error. It imports nothing and reads no source: descriptors may be used up."""
    text = str(error)
    places = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    trace = "".join(places) + repr(error)
    report = RankError(type(error).__name__, text, trace, notes=notes_for(text))
    return HostFailed("exception", "the agent failed", report)
