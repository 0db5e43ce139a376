"""The simulated caller, and the loop that connects the real state machine to the hosts."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from ...model.errors import FailureKind
from ...model.spec import GroupSpec
from ...protocol import messages as m
from ...protocol.commands import Command, Emit, Fail, Finish, Resolve, Send
from ...protocol.machine import SLOW_TICK, Machine
from ...system.clock import AwakeClock
from .clock import Pausable
from .oracle import KEEPS_ORDER, LOSES_NO_WORK, NAMES_THE_CAUSE, Violation
from .scenario import SimRequest
from .world import World

MakeMachine = Callable[..., Machine]
_SETTINGS = m.GroupSettings("simulated", b"", GroupSpec(1))


class SimCaller:
    def __init__(
        self,
        world: World,
        machine: MakeMachine,
        deliver: Callable[[Send], None],
        on_finish: Callable[[Finish], None],
    ) -> None:
        scenario = world.scenario
        phases = [(name, None) for name in scenario.phases]
        self.machine = machine(scenario.world_size, scenario.timeouts, _SETTINGS, phases)
        #: Shut while the caller is stopped, or another thread holds its GIL.
        self.running = Pausable()
        self.finished = False
        self._world, self._deliver, self._on_finish = world, deliver, on_finish
        self._awake = AwakeClock(SLOW_TICK, lambda: world.clock.now)
        self._script = deque(enumerate(scenario.requests))
        self._pending: dict[int, SimRequest] = {}
        self._awaited: int | None = None
        self._tick_at = math.inf

    def start(self, placeable: bool) -> None:
        self._tell(self.machine.start)
        if placeable:
            self._later(self._world.random() * 0.1, self._place)

    def hear(self, host: int, message: m.FromHost) -> None:
        self._world.note(f"host{host} says", message)
        self.running.run(self._tell, self.machine.receive, host, message)

    def lose(self, host: int) -> None:
        self.running.run(self._tell, self.machine.lost, host, "the connection closed")

    def abort(self) -> None:
        if self.machine.state not in ("closed", "failed"):
            self._world.oracle.expect("the caller aborts", (FailureKind.ABORTED,), (), **_ABORT)
        self._tell(self.machine.current.abort, "simulated")

    # The loop

    def _later(self, delay: float, action: Callable[..., None], *args: Any) -> None:
        self._world.clock.after(delay, self.running.run, action, *args)

    def _tell(self, method: Callable[..., None], *args: Any) -> None:
        clock, machine = self._world.clock, self.machine
        if self.finished:
            return
        now = self._awake()
        method(now, *args)
        while machine.commands:
            self._run_command(machine.commands.popleft())
        # A real timer is always a little late, which also gets past rounding.
        wake_at = clock.now + min(max(machine.current.wake_at - now, 0) + 1e-6, machine.pace)
        if wake_at < self._tick_at and not self.finished:
            self._tick_at = wake_at
            clock.at(wake_at, self._tick, wake_at)

    def _tick(self, due: float) -> None:
        if self.running.shut:
            # After a stall, what has arrived is read first.
            self.running.run(self._world.clock.after, 0, self._tick, due)
        elif due == self._tick_at:
            self._tick_at = math.inf
            self._tell(self.machine.tick)

    def _run_command(self, command: Command) -> None:
        world = self._world
        world.note("coordinator", command)
        if self.finished:
            raise Violation(KEEPS_ORDER, f"{command} came after the end")
        match command:
            case Send():
                self._send(command)
            case Emit(kind="ready"):
                self._later(0, self._proceed)
            case Resolve():
                self._resolved(command)
            case Fail():
                world.oracle.check_cause(command.cause)
            case Finish():
                self.finished = True
                if self._pending and world.oracle.cause is None:
                    raise Violation(LOSES_NO_WORK, f"it closed without answering {self._pending}")
                self._on_finish(command)

    def _send(self, command: Send) -> None:
        world, message = self._world, command.message
        if isinstance(message, m.Step) and message.action in (m.Action.CLOSE, m.Action.LEAVE):
            world.oracle.check_quiet(f"at the step {m.Action(message.action).name}")
        if isinstance(message, m.Kill) and not message.clean and world.oracle.cause is None:
            raise Violation(NAMES_THE_CAUSE, "it killed the group before it gave a cause")
        self._deliver(command)

    def _place(self) -> None:
        scenario = self._world.scenario
        rest: Any = (None, None, {}, None, (), (), "auto", scenario.timeouts.heartbeat)
        plans = []
        for index, ranks in enumerate(scenario.hosts):
            slots = tuple(m.RankSlot(rank, {}) for rank in ranks)
            plans.append((f"host{index}", m.Launch(slots, scenario.world_size, index, *rest)))
        self._tell(self.machine.placed, plans)

    # The user's program

    def _proceed(self) -> None:
        if self._script[0][1].alone and self._pending:
            self._later(0.5, self._proceed)
            return
        request_id, request = self._script.popleft()
        if request.kind == "close":
            self._tell(self.machine.current.close)
            return
        if request.kind == "idle":
            self._later(self._world.rng.choice((0.01, 0.2, 5.0)), self._proceed)
            return
        self._pending[request_id] = request
        # An inspection is only a question, which a close need not wait for.
        if request.awaited or request.kind == "inspect":
            self._awaited = request_id
        else:
            self._later(self._world.random() * 0.005, self._proceed)
        if request.kind in ("call", "script"):
            action = m.Action[request.kind.upper()]
            step = m.Step(request_id, action, request.name, ranks=request.ranks)
            self._tell(self.machine.current.submit, step, self._world.scenario.timeouts.call)
        else:
            self._tell(getattr(self.machine.current, request.kind), request_id)

    def _resolved(self, answer: Resolve) -> None:
        request = self._pending.pop(answer.request_id, None)
        if request is None:
            raise Violation(KEEPS_ORDER, f"request {answer.request_id} was answered twice")
        if request.kind == "drain":
            self._world.oracle.check_quiet("when drain() returned")
            if any(other.kind == "call" for other in self._pending.values()):
                raise Violation(LOSES_NO_WORK, "drain() returned while a call was running")
        if request.kind == "call":
            ranks = set(request.ranks or self._world.everyone) - answer.errors.keys()
            if answer.values != {rank: (answer.request_id, rank) for rank in ranks}:
                raise Violation(KEEPS_ORDER, f"{request.name} got the results {answer.values}")
        if answer.request_id == self._awaited:
            self._later(0, self._proceed)


#: An abort that comes after the last step is too late to matter.
_ABORT = {"fatal": False, "anonymous": True}
