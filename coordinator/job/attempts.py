"""The coordinating node's work: it runs the script on a group, and again after a failure."""

import asyncio
import dataclasses
import itertools
import math
import socket

from ..control.api.group import run_script
from ..control.api.start import Starting
from ..control.engine.events import is_reminder, say_reminder
from ..control.engine.loop import CoordinatorLoop
from ..control.engine.plan import prepare
from ..launchers.base import Launcher
from ..launchers.hosts import messages as m
from ..launchers.hosts import slurm
from ..launchers.hosts.launcher import Hosts, coordinating_node
from ..launchers.hosts.rendezvous import Rendezvous
from ..launchers.hosts.server import JoinedNode
from ..launchers.ray.launchers import Ray
from ..model.errors import FailureKind, GroupError
from ..model.status import Event
from ..model.text import printable
from ..protocol.restarts import RestartPolicy
from .exits import FAILED
from .repeats import RepeatFinder
from .signals import SignalRouter
from .task import Job, NodeTask, ScriptByNode


class Attempts:
    """Runs a job's script until it succeeds or may not restart, with ranks from one launcher."""

    def __init__(
        self, job: Job, signals: SignalRouter, launcher: Launcher, master_port: int | None = None
    ) -> None:
        self._job, self._signals = job, signals
        self._launcher, self._master_port = launcher, master_port
        # As under torchrun, a restart comes at once, and no length of running earns one back.
        self._policy = RestartPolicy(job.max_restarts, 0, 0, reset_after=math.inf)

    async def run(self) -> int:
        """Returns the exit status."""
        attempt, repeats = 0, RepeatFinder()
        async with self._launcher:
            while tasks := await self._gather(attempt):
                try:
                    await self._attempt(attempt, tasks)
                    return await self._succeed()
                except GroupError as error:  # Its report has been shown.
                    self._note_failure(error, tasks)
                    if repeat := repeats.note(error):
                        self._signals.announce(repeat)
                attempt += 1
                decision = self._policy.decide(attempt)
                if not decision.restarts:
                    break
                self._signals.announce(decision.reason)
                await asyncio.sleep(decision.delay)
        return FAILED

    async def _gather(self, attempt: int) -> list[NodeTask]:
        """Each node's task for this attempt. It is empty if too few nodes have come."""
        return [self._job.task]

    def _note_failure(self, error: GroupError, tasks: list[NodeTask]) -> None:
        """An attempt with these tasks has failed."""

    async def _succeed(self) -> int:
        """The exit status, once the ranks have ended well."""
        return 0

    async def _attempt(self, attempt: int, tasks: list[NodeTask]) -> None:
        job = self._job
        plan = prepare(job.spec_for(tasks, attempt), launcher=self._launcher, on_event=self._tell)
        plan.lease.master_port = self._master_port
        printer = job.display.begin(attempt, range(job.task.ranks if tasks[0] is job.task else 0))
        self._signals.group = loop = CoordinatorLoop(plan, printer)
        async with Starting(loop) as group:
            await run_script(group, ScriptByNode(tuple(task.script for task in tasks)))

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

    def __init__(
        self,
        job: Job,
        signals: SignalRouter,
        hosts: Hosts,
        listener: socket.socket,
        rendezvous: Rendezvous,
    ) -> None:
        super().__init__(job, signals, hosts)
        signals.speak_for(hosts)
        self._node, self._rendezvous = coordinating_node(hosts), rendezvous
        self._server = self._node.serve(listener, rendezvous.nodes, runs_script=True)

    async def _succeed(self) -> int:
        """Output that one node has lost fails the job on all, so that they share one status."""
        server, display = self._server, self._job.display
        own_is_whole, losers = await asyncio.gather(
            display.write_output(), server.run(server.write_output(display.news))
        )
        lost = ", ".join(["node 0"] * (not own_is_whole) + [str(node) for node in losers])
        if lost:
            self._signals.announce(f"the job failed, since output was lost on {lost}")
        return FAILED if lost else 0

    async def _gather(self, attempt: int) -> list[NodeTask]:
        job, node, meeting = self._job, self._node, self._rendezvous
        self._server.outlives_nodes = self._policy.decide(attempt + 1).restarts
        node.agents.warm_up(job.spec_for([job.task], attempt))
        before = self._seated()
        node.seating = await node.seat(
            job.display.news, meeting.limit, attempt, meeting.own_address
        )
        if node.seating is None:
            self._report_missing()
            return []
        seated, roster = self._seated(), self._server.roster
        for each, name in before.items():
            if each not in seated and (each is None or (each.failures and each in roster.present)):
                self._signals.announce(f"{name} has caused a failure, so a spare takes its place")
        if roster.count.least != roster.count.most:
            size = f"{len(seated)} of up to {roster.count.most} nodes"
            self._signals.announce(f"starting with {size}; the job's size is fixed until a restart")
        return [job.task if each is None else self._task_of(each) for each in seated]

    def _seated(self) -> dict[JoinedNode | None, str]:
        """The latest attempt's nodes and their names, in the order of ranks. None is ours."""
        if (seating := self._node.seating) is None:
            return {}
        own: dict[JoinedNode | None, str] = {None: f"node 0 ({printable(socket.gethostname())})"}
        return (own if seating.runs_ranks else {}) | {each: str(each) for each in seating.nodes}

    def _note_failure(self, error: GroupError, tasks: list[NodeTask]) -> None:
        """A node is blamed only if all of the culprits are its own, and it may be at fault."""
        if error.kind in (FailureKind.DEADLOCK, FailureKind.MISMATCH):
            return
        starts = itertools.accumulate((task.ranks for task in tasks), initial=0)
        for node, (first, end) in zip(self._seated(), itertools.pairwise(starts), strict=True):
            if error.ranks and all(first <= rank < end for rank in error.ranks):
                if node is None:
                    self._server.roster.own_failures += 1
                else:
                    node.failures += 1

    def _report_missing(self) -> None:
        roster, limit = self._server.roster, self._rendezvous.limit
        summary = f"{roster.describe_missing()} did not join in {limit:g} s"
        details = roster.describe_others(socket.gethostname())
        hint = "Its own output may say why. To wait longer, set --rdzv-conf join_timeout=SECONDS."
        if slurm.current_step():
            hint += " For a separate job in each of the Slurm step's tasks, give --standalone."
        error = GroupError(summary, FailureKind.PLACEMENT, "launch", details=details, hints=[hint])
        self._server.broadcast(m.Failure(error.to_dict()))
        self._job.display.failure(error.to_dict())

    def _task_of(self, node: JoinedNode) -> NodeTask:
        own, task = self._job.task, node.join.task
        if task is None:  # It ran `coordinator join`.
            return dataclasses.replace(own, ranks=node.join.ranks or own.ranks, folder=None)
        assert isinstance(task, NodeTask)
        names = ", ".join(
            name for name in own.settings if task.settings[name] != own.settings[name]
        )
        if names:
            self._signals.announce(f"{node} has another {names}; node 0's holds for all")
        return task
