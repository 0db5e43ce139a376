"""A simulated rank: it runs steps in order, enters collectives and passes messages."""

import signal
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from ...diagnosis.evidence import CollectiveCount, CommSummary, Exited, Failed, RankError, Recovery
from ...model.errors import FailureKind as Kind
from ...protocol import messages as m
from ...protocol.termination import MessageCounter
from .clock import Pausable
from .scenario import COLLECTIVE_PHASES, HARMLESS_DELAY, LIMIT, SimRequest
from .world import World

_BOOM = RankError("ValueError", "simulated", "")
_LOST = RankError("RuntimeError", "Connection closed by peer", "", lost_peer=True)
_NO_REQUEST = SimRequest("phase")
_FACTS = dict.fromkeys(("python", "torch", "coordinator", "device", "nccl", "dtype"), "1.0")
_CLOSING = (m.Action.CLOSE, m.Action.LEAVE)


class RanksHost(Protocol):
    network: Pausable

    def say(self, message: m.FromHost) -> None: ...
    def reaped(self, exited: Exited) -> None: ...


class SimRank:
    def __init__(self, world: World, host: RanksHost, rank: int, peers: list["SimRank"]) -> None:
        self.world, self.host, self.rank, self._peers = world, host, rank, peers
        self.network = host.network
        self.pid = 1000 + rank
        self.alive = True
        #: Shut while a signal stops the process.
        self.running = Pausable()
        self.unreapable = False
        #: It has done all that the group will ask of it.
        self.left = False
        self.step: m.Step | None = None
        #: "computing", "sleeping", "collective", "unwinding" or "idle".
        self.doing = "idle"
        self.issued = self.completed = 0
        self.counter = MessageCounter()
        self.handlers = 0
        self.unwinding: RankError | None = None
        #: The calls whose futures are not done.
        self.deferred: list[int] = []
        self._queue: deque[m.Step] = deque()
        self._paused = False
        self._last_phase: int | None = None
        self._fault: str | None = None

    def later(self, delay: float, action: Callable[..., None], *args: Any) -> None:
        self.world.clock.after(delay, self.do, action, *args)

    def do(self, action: Callable[..., None], *args: Any) -> None:
        """Now, or once the process runs again, or never if it is dead by then."""
        if self.alive and self.running.shut:
            self.running.run(self.do, action, *args)
        elif self.alive:
            action(*args)

    def die(self, status: int, output: tuple[str, ...] = ()) -> None:
        if self.alive:
            self.alive = False
            self.host.reaped(Exited(self.rank, status, output))
            if not self.left:
                self.world.fabric.disconnect()

    # Steps

    def take(self, step: m.Step) -> None:
        self._queue.append(step)
        self._next()

    def resume(self) -> None:
        self._paused = False
        self._next()

    def _next(self) -> None:
        if self.step or self._paused or not self._queue:
            return
        self.step = step = self._queue.popleft()
        self.doing, self._fault = "computing", None
        if step.action <= m.Action.PHASE or step.action in _CLOSING:
            self.world.oracle.check_barrier(self.rank, step.name, self._last_phase)
            self._last_phase = step.id
        if step.action != m.Action.LEAVE:
            self._fault = self.world.fault_for(self.rank, step.name)
        self.later(self.world.random() * 0.005, self._work)

    def _work(self) -> None:
        match self._fault:
            case "exit" | "skip" if self._request().kind == "script":
                # That is how a script ends, so it is a fault only if the others still need it.
                what, kinds = f"rank {self.rank} leaves early", (Kind.EXIT, Kind.DEADLOCK)
                if self._collective():
                    self.world.oracle.expect(what, kinds, {self.rank}, fatal=False)
                    self.world.oracle.skippers.add(self.rank)
                self._end(None)
            case "raise":
                self._expect(Kind.EXCEPTION)
                self._fail(_BOOM)
            case "raise_late":  # A `finally` destroys the groups, so its victims speak first.
                self._expect(Kind.EXCEPTION)
                self.doing, self.unwinding = "unwinding", _BOOM
                self.world.fabric.disconnect()
                # A victim that exits without a word looks like a cause once the window has closed.
                longest = 0.3 if "exits" in self.world.victim_styles else 3.0
                self.later(self.world.rng.choice((0.02, 0.3, longest)), self._fail, _BOOM)
            case "exit" | "segfault":
                self._expect(Kind.EXIT)
                self.die(0 if self._fault == "exit" else -signal.SIGSEGV)
            case "hang":
                self._expect(Kind.TIMEOUT)
                self.doing = "sleeping"
            case "slow":
                self.later(HARMLESS_DELAY, self._communicate)
            case "loading":
                self._load(6)
            case "recover_early" if self._collective():
                self._expect(Kind.EXCEPTION, fatal=False)
                self._end(_BOOM)
            case "skip" if self._collective():
                self.world.oracle.expect(
                    f"rank {self.rank} skips a collective",
                    (Kind.DEADLOCK, Kind.TIMEOUT),
                    {self.rank},
                    fatal=False,
                )
                self.world.oracle.skippers.add(self.rank)
                self.collective_ended()
            case _:
                self._communicate()

    def _load(self, parts: int) -> None:
        """Takes longer than the deadline in all, but reports progress."""
        if parts:
            self.host.say(m.Progress(self.rank, f"{parts} parts to go"))
            self.later(LIMIT / 4, self._load, parts - 1)
        else:
            self._communicate()

    def _expect(self, kind: Kind, *, fatal: bool = True) -> None:
        assert self.step
        phases = (self.step.name,) if self.step.id < 0 else ("call", "drain")
        what = f"{self._fault} on rank {self.rank} in {self.step.name}"
        self.world.oracle.expect(what, (kind,), {self.rank}, phases=phases, fatal=fatal)

    def _request(self) -> SimRequest:
        assert self.step
        return self.world.requests.get(self.step.name, _NO_REQUEST)

    def _collective(self) -> bool:
        assert self.step
        return self.step.name in COLLECTIVE_PHASES or self._request().collective

    def _communicate(self) -> None:
        if self._collective():
            self.doing = "collective"
            self.issued += 1
            self.world.oracle.waiters.add(self.rank)
            self.world.fabric.enter(self)
        else:
            self.collective_ended()

    def collective_ended(self) -> None:
        assert self.step
        self.completed = self.issued
        self.world.oracle.waiters.discard(self.rank)
        if self._fault in ("hold", "handler_raises"):
            self._send(self, 0, self._fault)
        if (hops := self._request().hops) and self.step.action != m.Action.LEAVE:
            self._scatter(hops)
        if self._fault == "recover" and "skip" in self.world.struck:
            self._expect(Kind.EXCEPTION, fatal=False)  # Ranks that are out of step can't recover.
        self._end(_BOOM if self._fault == "recover" else None)

    def collective_broke(self) -> None:
        style = self.world.rng.choice(self.world.victim_styles)
        if style == "raises":
            self._fail(_LOST)
        elif style == "aborts":
            self.die(-signal.SIGABRT, ("gloo::IoException: Connection closed by peer",))
        elif style == "exits":
            self.die(1)

    def _fail(self, error: RankError) -> None:
        assert self.step
        self.host.say(Failed(self.rank, self.step.id, error))
        self.doing, self.step, self.unwinding, self._paused = "idle", None, None, True

    def _end(self, error: RankError | None) -> None:
        defers = self._request().deferred and self.world.random() < 0.7
        step, self.step, self.doing = self.step, None, "idle"
        assert step
        self.world.oracle.ended[step.id] += 1
        if step.action == m.Action.SCRIPT:
            self.die(0)
            self.left = True
            return
        issued = CommSummary(0, {"gloo": CollectiveCount(self.issued, 0)}) if step.id >= 0 else None
        answer: m.Done | Failed = m.Done(self.rank, step.id, self._result(step), issued)
        if error:
            answer = Failed(self.rank, step.id, error, Recovery.IN_STEP, issued)
        if defers:
            self.deferred.append(step.id)
            self.host.say(m.Deferred(self.rank, step.id))
            self.later(self.world.rng.choice((0.001, 0.02, HARMLESS_DELAY)), self._complete, answer)
        else:
            self._paused = bool(error)
            self.host.say(answer)
        if step.action == m.Action.LEAVE:
            self.left = True
            self.later(self.world.random() * 0.01, self.die, 0)
        self._next()

    def _complete(self, answer: m.Done | Failed) -> None:
        assert answer.step is not None
        self.host.say(answer)
        self.deferred.remove(answer.step)

    def _result(self, step: m.Step) -> object:
        if self._fault == "disagree" and len(self._peers) > 1:
            what = f"rank {self.rank} has another torch"
            self.world.oracle.expect(what, (Kind.MISMATCH,), {self.rank}, anonymous=True)
            return {**_FACTS, "torch": f"2.{self.rank}"}
        if step.name == "preflight":
            return dict(_FACTS)
        return (step.id, self.rank) if step.id >= 0 else None

    # Peer messages

    def _scatter(self, hops: int) -> None:
        for _ in range(self.world.rng.choice((0, 1, 1, 2))):
            self._send(self.world.rng.choice(self._peers), hops - 1, None)

    def _send(self, receiver: "SimRank", hops: int, fault: str | None) -> None:
        self.counter.sending(receiver.rank)
        self.world.oracle.unfinished += 1

        def arrive() -> None:
            if receiver.alive:
                receiver.do(receiver._handle, self, hops, fault)
            else:
                self.do(self.host.say, Failed(self.rank, None, _LOST))

        route = (self.network.run, receiver.network.run, arrive)
        self.world.clock.after(self.world.random() * 0.01, *route)

    def _handle(self, sender: "SimRank", hops: int, fault: str | None) -> None:
        self.handlers += 1
        if fault == "hold":
            what = f"rank {self.rank} never releases a hold"
            self.world.oracle.expect(what, (Kind.TIMEOUT,), {self.rank}, phases=("drain", "close"))
        elif fault == "handler_raises":
            what = f"a handler raises on {self.rank}"
            self.world.oracle.expect(what, (Kind.EXCEPTION,), {self.rank})
            self.host.say(Failed(self.rank, None, _BOOM))
        else:
            self.later(self.world.random() * 0.01, self._handled, sender, hops)

    def _handled(self, sender: "SimRank", hops: int) -> None:
        if hops:
            self._scatter(hops)
        self.handlers -= 1
        self.counter.finished(sender.rank)
        self.world.oracle.unfinished -= 1

    def count(self, round: int) -> None:
        counters = self.counter.snapshot()._replace(running=("handler",) * self.handlers)
        self.host.say(m.Counted(self.rank, round, counters))
