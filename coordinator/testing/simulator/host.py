"""A simulated agent, with what it would see of its ranks."""

import signal

from ...diagnosis.evidence import Evidence, Exited, RankView
from ...diagnosis.operations import Communicator, Completion, Frame, Operation, OperationLog, Series
from ...diagnosis.questions import Depth, Inspect, Inspected
from ...protocol import messages as m
from .caller import SimCaller
from .clock import Pausable, SimLink
from .rank import SimRank
from .world import World

_USER = Frame("/app/model.py", 10, "forward")
_C10D = "/site-packages/torch/distributed/distributed_c10d.py"
_STACKS = {
    "idle": (),
    "computing": (_USER,),
    "sleeping": (_USER,),
    "collective": (_USER, Frame(_C10D, 1, "all_reduce")),
    "unwinding": (_USER, Frame(_C10D, 2, "destroy_process_group")),
}


class SimHost:
    def __init__(self, world: World, index: int, peers: list[SimRank], caller: SimCaller) -> None:
        self.world, self.index, self.name = world, index, f"host{index}"
        self._caller = caller
        #: Shut while the host is cut off, or frozen, which looks the same from outside.
        self.network = Pausable()
        self.ranks = [SimRank(world, self, rank, peers) for rank in world.scenario.hosts[index]]
        self.launched = False
        self.crashed = False
        self._killing = self._swept = False
        latency = world.scenario.latency
        self.down = SimLink(world.clock, world.rng, latency, self.network)
        self._up = SimLink(world.clock, world.rng, latency, self.network)

    def say(self, message: m.FromHost) -> None:
        if not (self.crashed or self._swept):
            self._up.send(self._caller.hear, self.index, message)

    def reaped(self, exited: Exited) -> None:
        # The kernel closes a process's sockets before its parent hears, so victims may be quicker.
        self.world.clock.after(self.world.random() * 0.003, self.say, exited)

    def receive(self, message: m.ToHost) -> None:
        if self.crashed or self._killing:
            return
        match message:
            case m.Step():
                for rank in self.ranks:
                    if message.ranks is None or rank.rank in message.ranks:
                        rank.do(rank.take, message)
            case m.Count():
                for rank in self.ranks:
                    rank.later(self.world.random() * 0.002, rank.count, message.id)
            case m.Resume():
                for rank in self.ranks:
                    if rank.rank in message.ranks:
                        rank.do(rank.resume)
            case Inspect():
                self._inspect(message)
            case m.Launch():
                self._beat(message.heartbeat / 4)
                self.world.clock.after(self.world.random() * 0.05, self._launch)
            case m.Kill():
                self._killing = True
                self.world.clock.after(message.grace + self.world.random() * 0.01, self._kill)

    def crash(self) -> None:
        """The agent dies, and its keeper sweeps up."""
        if not (self.crashed or self._swept):
            self._up.send(self._caller.lose, self.index)
            self.crashed = True
            for rank in self.ranks:
                rank.die(-signal.SIGKILL)

    def _launch(self) -> None:
        if not (self.crashed or self._killing):
            self.launched = True
            pids = {rank.rank: rank.pid for rank in self.ranks}
            self.say(m.Launched(self.name, pids, None if self.index else ("10.0.0.1", 1)))

    def _beat(self, interval: float) -> None:
        self.say(m.Heartbeat(tuple(r.rank for r in self.ranks if r.alive and r.running.shut)))
        self.world.clock.after(interval, self._beat, interval)

    def _kill(self) -> None:
        stuck = tuple(r.pid for r in self.ranks if self.launched and r.alive and r.unreapable)
        for rank in self.ranks:
            if self.launched and rank.pid not in stuck:
                rank.die(-signal.SIGKILL)
        self.world.clock.after(m.REAP_LIMIT if stuck else 0.004, self._report_sweep, stuck)

    def _report_sweep(self, survivors: tuple[int, ...]) -> None:
        self.say(m.Swept(survivors))
        self._swept = True

    def _inspect(self, request: Inspect) -> None:
        ranks = self.ranks if self.launched else []
        evidence = tuple(self._look(rank, request.depth) for rank in ranks)
        silent = request.depth > Depth.PROCFS and any(seen.state == "T" for seen in evidence)
        delay = 1.0 if silent else self.world.random() * 0.002
        self.world.clock.after(delay, self.say, Inspected(request.id, evidence))

    def _look(self, rank: SimRank, depth: Depth) -> Evidence:
        log = self._log(rank)
        if not rank.alive or rank.running.shut:
            return Evidence(rank.rank, "T" if rank.alive else "X", 0.0, log=log)
        busy = rank.doing == "computing"
        cpu_seconds = self.world.clock.now if busy else 0.0
        view = RankView(rank.step and rank.step.id, _STACKS[rank.doing], {}, rank.handlers > 0)
        if rank.deferred and not rank.step:
            view = view._replace(work=rank.deferred[0], deferred=True)
        asked = None if depth == Depth.PROCFS else view._replace(unwinding=rank.unwinding)
        return Evidence(rank.rank, "R" if busy else "S", cpu_seconds, view=asked, log=log)

    def _log(self, rank: SimRank) -> OperationLog:
        world, series = Communicator("gloo", "world", self.world.everyone, "gloo"), Series("gloo")
        unfinished = rank.issued > rank.completed
        outcome = Completion.PENDING if unfinished else Completion.DONE
        last = Operation(rank.issued, series, rank.issued, "all_reduce", outcome=outcome)
        waits = (last,) if rank.doing == "collective" else ()
        return OperationLog(
            {"gloo": world},
            {series: rank.issued},
            recent=(last,) if rank.issued else (),
            waits=waits,
            failed=last if unfinished and not waits else None,
            issued=rank.issued,
            completions=rank.completed,
        )
