"""One simulated run: hosts, a caller, and the faults that fire at a moment of their own."""

import signal
from random import Random

from ...diagnosis.evidence import HostFailed
from ...model.errors import FailureKind as Kind
from ...protocol import messages as m
from ...protocol.commands import Finish, Send
from ...protocol.machine import Machine
from .caller import MakeMachine, SimCaller
from .clock import Pausable
from .host import SimHost
from .oracle import NEVER_HANGS, Violation
from .rank import SimRank
from .scenario import HARMLESS_DELAY, Scenario, SimFault
from .world import Log, World

#: Virtual seconds. No scenario, with all its delays and deadlines on end, comes near this.
_FOREVER = 180.0
_STALL = 10.0


class Simulation(World):
    def __init__(
        self, scenario: Scenario, rng: Random, machine: MakeMachine = Machine, log: Log = None
    ) -> None:
        super().__init__(scenario, rng, log)
        self.ranks: list[SimRank] = []
        self.caller = SimCaller(self, machine, self._deliver, self._end)
        indices = range(len(scenario.hosts))
        self.hosts = [SimHost(self, index, self.ranks, self.caller) for index in indices]
        self.ranks += sorted((r for host in self.hosts for r in host.ranks), key=lambda r: r.rank)
        self._host_of = {rank.rank: host for host in self.hosts for rank in host.ranks}
        self._sends = 0
        self._lost: set[int] = set()

    def run(self) -> None:
        """Raises `Violation` as soon as a promise is broken."""
        placeable = all(fault.kind != "no_room" for fault in self.scenario.faults)
        if not placeable:
            self.struck.append("no_room")
            self.oracle.expect("no host has room", (Kind.TIMEOUT,), (), anonymous=True)
        self.caller.start(placeable)
        self.clock.run(_FOREVER)
        if not self.caller.finished:
            raise Violation(NEVER_HANGS, f"it is still in {self.caller.machine.phase}")

    def _end(self, finish: Finish) -> None:
        alive = {r.pid: h.index for h in self.hosts for r in h.ranks if r.alive and h.launched}
        self.oracle.check_end(finish, alive, self._lost)
        self.clock.stop()

    def _deliver(self, send: Send) -> None:
        message = send.message
        for host in (self.hosts[index] for index in send.hosts):
            host.down.send(host.receive, message)
        self._sends += 1
        for fault in self.scenario.faults:
            if fault.send == self._sends or (fault.send == 0 and isinstance(message, m.Kill)):
                self.clock.after(fault.delay, self._fire, fault)

    def _fire(self, fault: SimFault) -> None:
        rank, host = self.ranks[fault.rank], self._host_of[fault.rank]
        self.note(f"FAULT on rank {rank.rank} or {host.name}:", fault.kind)
        if fault.kind in ("kill", "stop", "pause", "unreapable"):
            if not (rank.alive and host.launched):
                return
            self._fire_on_rank(fault.kind, rank)
        elif fault.kind in ("abort", "stall"):
            self._fire_on_caller(fault.kind)
        else:
            self._fire_on_host(fault.kind, host)
        self.struck.append(fault.kind)

    def _fire_on_rank(self, kind: str, rank: SimRank) -> None:
        what, fatal = f"{kind} on rank {rank.rank}", not rank.left
        if kind == "kill":
            self.oracle.expect(what, (Kind.EXIT,), {rank.rank}, fatal=fatal)
            rank.die(-signal.SIGKILL)
        elif kind == "stop":
            # One that has closed its connections already is lost to its peers, not just late.
            kinds = (Kind.TIMEOUT, Kind.UNREACHABLE) if rank.unwinding else (Kind.TIMEOUT,)
            self.oracle.expect(what, kinds, {rank.rank}, fatal=fatal)
            rank.running.close()
        elif kind == "pause":
            self.oracle.paused.add(rank.rank)
            self._shut_for(rank.running, HARMLESS_DELAY)
        else:
            rank.unreapable = True

    def _fire_on_host(self, kind: str, host: SimHost) -> None:
        what, ranks = f"{kind} on {host.name}", [rank.rank for rank in host.ranks]
        fatal = not all(rank.left for rank in host.ranks)
        if kind == "blip":
            self._shut_for(host.network, HARMLESS_DELAY)
        elif kind == "template":
            self.oracle.expect(what, (Kind.EXIT,), (), fatal=fatal, anonymous=True)
            host.say(HostFailed("exit", "the store's process died"))
        else:
            self.oracle.expect(what, (Kind.UNREACHABLE,), ranks, fatal=fatal)
            self._lost.add(host.index)
            host.crash() if kind == "crash" else host.network.close()

    def _fire_on_caller(self, kind: str) -> None:
        if kind == "abort":
            self.caller.running.run(self.caller.abort)
        else:
            self._shut_for(self.caller.running, self.random() * _STALL)

    def _shut_for(self, gate: Pausable, seconds: float) -> None:
        gate.close()
        self.clock.after(seconds, gate.open)
