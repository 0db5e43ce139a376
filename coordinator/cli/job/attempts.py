"""The coordinating node's work: it runs the script on a group, and again after a failure."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial

from ...control.api.start import Starting
from ...control.engine.events import is_reminder, say_reminder
from ...control.engine.plan import prepare
from ...launchers.base import Launcher
from ...launchers.hosts import messages as m
from ...launchers.hosts.addresses import is_loopback
from ...launchers.hosts.launcher import Hosts
from ...launchers.hosts.lease import Seating, not_joined
from ...launchers.hosts.node import choose_address
from ...launchers.hosts.server import JoinedNode
from ...launchers.ray.launchers import Ray
from ...model.errors import FailureKind, GroupError
from ...model.spec import GroupSpec, check_count
from ...model.status import Event
from ...system.executors import call_soon
from ..exiting import FAILED
from ..signals import SignalRouter
from .display import JobDisplay
from .rendezvous import Rendezvous
from .task import NodeTask, ScriptByNode, rank_variables


@dataclasses.dataclass
class Job:
    task: NodeTask
    #: Makes the spec, given `world_size` and `env`.
    spec: Callable[..., GroupSpec]
    max_restarts: int
    display: JobDisplay
    signals: SignalRouter

    def spec_for(self, tasks: list[NodeTask], attempt: int = 0) -> GroupSpec:
        envs = rank_variables(tasks, attempt, self.max_restarts)
        return self.spec(world_size=len(envs), env=envs.__getitem__)


class Attempts:
    """For a command that starts every rank itself."""

    def __init__(self, job: Job, launcher: Launcher, master_port: int | None = None) -> None:
        self._job, self._launcher, self._master_port = job, launcher, master_port
        self._can_restart = True

    async def run(self) -> int:
        """Returns the exit status."""
        check_count("max_restarts", self._job.max_restarts, 0, 10**9)
        async with self._launcher:
            for attempt in range(self._job.max_restarts + 1):
                with contextlib.suppress(GroupError):  # Its report has been shown.
                    await self._attempt(attempt)
                    return await self._succeed()
                if not self._can_restart:
                    break
        return FAILED

    async def _gather(self, attempt: int) -> list[NodeTask]:
        """By node."""
        return [self._job.task]

    async def _succeed(self) -> int:
        """The exit status, once the ranks have ended well."""
        return 0

    def _announce(self, text: str) -> None:
        self._job.display.news(text)

    async def _attempt(self, attempt: int) -> None:
        job = self._job
        if attempt:
            self._announce(f"restart {attempt} of {job.max_restarts}")
        tasks = await self._gather(attempt)
        plan = prepare(job.spec_for(tasks, attempt), launcher=self._launcher, on_event=self._tell)
        plan.lease.master_port = self._master_port
        starting = Starting(plan)
        job.signals.group = loop = starting._coordinator
        loop.printer = job.display.begin(attempt, range(job.task.ranks))
        async with starting as group:
            await group._run_script(ScriptByNode(tuple(task.script for task in tasks)))

    def _tell(self, event: Event) -> None:
        placing = (event.kind, event.phase) == ("waiting", "launch")
        if event.error is not None:  # Now, since the error is raised only after the grace.
            self._job.display.failure(event.error.to_dict())
        elif is_reminder(event):
            say_reminder(event)
        elif event.kind in ("notice", "straggler") or (placing and isinstance(self._launcher, Ray)):
            self._job.display.news(event.message)


class AttemptsAcrossNodes(Attempts):
    """Each attempt takes the nodes that have joined by then. Their tasks decide its size."""

    def __init__(self, job: Job, hosts: Hosts, rendezvous: Rendezvous) -> None:
        super().__init__(job, hosts)
        assert hosts._server
        self._hosts, self._server, self._rendezvous = hosts, hosts._server, rendezvous

    def _announce(self, text: str) -> None:
        super()._announce(text)
        self._server.broadcast(m.News(text))

    async def _succeed(self) -> int:
        """Output that one node has lost fails the job on all, so that they share one status."""
        server = self._server
        own_is_whole, losers = await asyncio.gather(
            self._job.display.write_output(), server.run(server.write_output())
        )
        if lost := ["node 0"] * (not own_is_whole) + [str(node) for node in losers]:
            self._announce(f"the job failed, since output was lost on {', '.join(lost)}")
        self._hosts._exit_status = FAILED if lost else 0
        return self._hosts._exit_status

    async def _gather(self, attempt: int) -> list[NodeTask]:
        own, self._server.outlives_nodes = self._job.task, attempt < self._job.max_restarts
        self._hosts._local.warm_up(self._job.spec_for([own], attempt))
        nodes = await self._wait_for_nodes()
        least, most, _ = self._server.roster.count
        if least != most:
            size = f"{len(nodes) + 1} of up to {most} nodes"
            self._announce(f"starting with {size}; the job's size is fixed until a restart")
        seen = min((node.our_address for node in nodes), key=is_loopback, default=None)
        address = seen and choose_address(self._rendezvous.own_address, seen)
        self._hosts._seating = Seating(nodes, attempt, address)
        return [own, *map(self._task_of, nodes)]

    async def _wait_for_nodes(self) -> list[JoinedNode]:
        server, limit = self._server, self._rendezvous.limit
        waiting = partial(call_soon, asyncio.get_running_loop(), self._job.display.news)
        if (nodes := await server.run(server.gather(waiting, limit))) is not None:
            return nodes
        summary, details = not_joined(server)
        hint = "Its own output may say why. To wait longer, set --rdzv-conf join_timeout=SECONDS."
        summary, kind = f"{summary} in {limit:g} s", FailureKind.PLACEMENT
        error = GroupError(summary, kind, "launch", details=details, hints=[hint])
        server.broadcast(m.Failure(error.to_dict()))
        self._job.display.failure(error.to_dict())
        self._can_restart = False
        raise error

    def _task_of(self, node: JoinedNode) -> NodeTask:
        own = self._job.task
        if (task := node.join.task) is None:  # It ran `coordinator join`.
            return dataclasses.replace(own, ranks=node.join.ranks or own.ranks, folder=None)
        assert isinstance(task, NodeTask)
        if differing := [
            name for name in own.settings if task.settings[name] != own.settings[name]
        ]:
            self._announce(f"{node} has another {', '.join(differing)}; node 0's holds for all")
        return task
