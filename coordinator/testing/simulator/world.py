"""One simulated run: hosts, a caller, and the mishaps that befall them."""

import random
import signal
from collections.abc import Callable

from ...model.errors import FailureKind as Kind
from ...protocol import messages as m
from ...protocol.commands import Finish
from ...protocol.machine import Machine
from .caller import SimCaller
from .clock import Clock, Pausable
from .fabric import Fabric
from .host import SimHost
from .oracle import NEVER_HANGS, BrokenPromise, Oracle
from .rank import SimRank
from .scenario import HARMLESS_DELAY, Scenario, SimFault

#: Virtual seconds. No scenario, with all its delays and deadlines on end, comes near this.
_FOREVER = 180.0
_STALL = 10.0
#: What ranks do when their collective breaks. NCCL's may never notice.
_VICTIMS = (
    ("raises",),
    ("raises",),
    ("raises", "aborts", "exits", "waits"),
    ("exits",),
    ("waits",),
)


def _victim_styles(scenario: Scenario, rng: random.Random) -> tuple[str, ...]:
    """A victim that exits without a word can be told from a cause only by the culprit's report.

    That never comes if the culprit is a script that ended well, or is stopped as it cleans up.
    """
    styles = rng.choice(_VICTIMS)
    struck = {(fault.kind, fault.rank) for fault in scenario.faults}
    muted = any(("stop", rank) in struck for kind, rank in struck if kind == "raise_late")
    if muted or any(request.kind == "script" for request in scenario.requests):
        return tuple(style for style in styles if style != "exits") or ("aborts",)
    return styles


class World:
    def __init__(
        self,
        scenario: Scenario,
        rng: random.Random,
        machine: Callable[..., Machine] = Machine,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.scenario, self.rng, self.random = scenario, rng, rng.random
        self.clock = Clock()
        self.oracle = Oracle(scenario.world_size)
        self.fabric = Fabric(self)
        self.everyone = tuple(range(scenario.world_size))
        self.requests = {request.name: request for request in scenario.requests}
        self.hosts = [SimHost(self, index, ranks) for index, ranks in enumerate(scenario.hosts)]
        self.ranks = sorted((r for host in self.hosts for r in host.ranks), key=lambda r: r.rank)
        self.caller = SimCaller(self, machine)
        self.victim_styles = _victim_styles(scenario, rng)
        #: The kinds of mishap that have come to pass.
        self.struck: list[str] = []
        self._log = log
        self._planted = {(each.rank, each.step): each.kind for each in scenario.faults}
        self._sends = 0
        self._lost: set[int] = set()

    def run(self) -> None:
        """Raises `BrokenPromise` as soon as a promise is."""
        placeable = all(fault.kind != "no_room" for fault in self.scenario.faults)
        if not placeable:
            self.struck.append("no_room")
            self.oracle.expect("no host has room", (Kind.TIMEOUT,), (), anonymous=True)
        self.caller.start(placeable)
        self.clock.run(_FOREVER)
        if not self.caller.finished:
            raise BrokenPromise(NEVER_HANGS, f"it is still in {self.caller.machine.phase}")

    def end(self, finish: Finish) -> None:
        alive = {r.pid: r.host.index for r in self.ranks if r.alive and r.host.launched}
        self.oracle.check_end(finish, alive, self._lost)
        self.clock.stop()

    def note(self, who: str, what: object) -> None:
        if self._log:
            self._log(f"{self.clock.now:9.4f} {who} {what}")

    def fault_for(self, rank: int, step: str) -> str | None:
        if kind := self._planted.get((rank, step)):
            self.struck.append(kind)
            self.note(f"MISHAP on rank {rank}:", kind)
        return kind

    def sent(self, message: m.ToHost) -> None:
        self._sends += 1
        for fault in self.scenario.faults:
            if fault.send == self._sends or (fault.send == 0 and isinstance(message, m.Kill)):
                self.clock.after(fault.delay, self._fire, fault)

    def _fire(self, fault: SimFault) -> None:
        rank = self.ranks[fault.rank]
        self.note(f"MISHAP on rank {rank.rank} or {rank.host.name}:", fault.kind)
        if fault.kind in ("kill", "stop", "pause", "unreapable"):
            if not (rank.alive and rank.host.launched):
                return
            self._fire_on_rank(fault.kind, rank)
        elif fault.kind in ("abort", "stall"):
            self._fire_on_caller(fault.kind)
        else:
            self._fire_on_host(fault.kind, rank.host)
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
            host.say(m.HostFailed("exit", "the store's process died"))
        else:
            self.oracle.expect(what, (Kind.UNREACHABLE,), ranks, fatal=fatal)
            self._lost.add(host.index)
            host.crash() if kind == "crash" else host.network.close()

    def _fire_on_caller(self, kind: str) -> None:
        if kind == "abort":
            self.caller.running.run(self.caller.abort)
        else:
            self._shut_for(self.caller.running, self.random() * _STALL)

    def _shut_for(self, pausable: Pausable, seconds: float) -> None:
        pausable.close()
        self.clock.after(seconds, pausable.open)
