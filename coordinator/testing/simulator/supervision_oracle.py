"""What a supervisor has been told, against which each of its commands is checked."""

from dataclasses import dataclass
from typing import Any

from ...protocol.supervision import commands as c
from ...protocol.supervision.calls import MOST_FAILURES
from .clock import Clock
from .oracle import LEAVES_NOTHING, LOSES_NO_WORK, NEVER_HANGS, SPARES_THE_HEALTHY, Violation

REPEATS_WITH_LEAVE = "It repeats a call only with leave"
KEEPS_CALLS_IN_ORDER = "It keeps calls in order"
TAKES_OVER_AT_ONCE = "A ready standby takes over at once"


@dataclass
class SimCall:
    id: int
    retries: float
    patience: float
    kills: bool
    streams: bool
    runs: int = 0
    #: Since when it has had no group, and the one that it has.
    since: float = 0
    group: int | None = None
    withdrawn: bool = False
    ended: bool = False
    #: It came back from a replaced group, so later calls may have gone ahead.
    overtaken: bool = False


def _require(holds: object, promise: str, how: str) -> None:
    if not holds:
        raise Violation(promise, how)


class SupervisionOracle:
    def __init__(self, clock: Clock, standby: int, max_restarts: float) -> None:
        self._clock, self._standby, self._max_restarts = clock, standby, max_restarts
        self.calls: list[SimCall] = []
        self.replacing: int | None = None
        self._states: dict[int, str] = {}
        self._workers: dict[int, int] = {}
        self._current: int | None = None
        #: Every group that has been current, and the ended ones that still hold what they kept.
        self._promoted: set[int] = set()
        self._keeping: set[int] = set()
        self._last_sent: dict[int, int] = {}
        self._worker = self._charged = self._stops = 0
        #: The calls that have begun in two failures each, since the last answer.
        self._fatal: set[int] = set()
        self._stopping = self._switching = False

    def hear(self, name: str, *args: Any) -> None:
        self._switching = name == "ready" and self._workers[args[0]] == self.replacing
        if name in ("parked", "ready") and self._states[args[0]] not in ("failed", "stopped"):
            self._states[args[0]] = name
        elif name == "failed":
            self._failed(*args)
        elif name == "ended":
            del self._states[args[0]]
            self._keeping.add(args[0])
        elif name == "submit":
            self.calls[args[0]].since = self._clock.now
        elif name == "answered":
            self._end(self.calls[args[0]])
            self._fatal.clear()
        elif name == "withdraw":
            self.calls[args[0]].withdrawn = True
        elif name in ("replace", "cancel_replace"):
            self.replacing = args[0] if args else None
        self._stopping |= name == "close"

    def gave_up(self, has: bool) -> None:
        if has and not self._stopping:
            how = f"it gave up after {self._charged} failures that no call had repeated"
            worst = max(self._charged, len(self._fatal))
            _require(worst > self._max_restarts, SPARES_THE_HEALTHY, how)
            self._stopping = True

    def check_run(self, call: SimCall) -> None:
        call.runs += 1
        _require(call.runs <= call.retries + 1, REPEATS_WITH_LEAVE, f"{call} began again")

    def check(self, command: c.SupervisorCommand) -> None:
        match command:
            case c.LaunchGroup(id, worker, standby):
                _require(not self._stopping, LEAVES_NOTHING, "a group was started after the close")
                self._require_reaped(not standby)
                self._states[id], self._workers[id] = "starting", worker
            case c.ResumeGroup(id):
                self._require_reaped(True)
                self._states[id] = "starting"
            case c.Promote(id):
                self._current, self._worker = id, self._workers[id]
                self._promoted.add(id)
            case c.StopGroup(id):
                needed = id == self._current and not (self._stopping or self._switching)
                _require(not needed, SPARES_THE_HEALTHY, f"the current group, {id}, was stopped")
                self._check_idle(id)
                self._states[id] = "failed" if self._states[id] == "failed" else "stopped"
            case c.SendCall(call, id):
                self._check_send(self.calls[call], id)
            case c.RefuseCall(call, why):
                self._check_refusal(self.calls[call], why)
            case c.ReleaseKept(id, True):
                self._keeping.remove(id)
            case c.Replaced(worker, outcome):
                right = worker == self.replacing and (outcome != "done" or worker == self._worker)
                _require(right, LOSES_NO_WORK, f"{command} is not the answer")
                self.replacing = None
            case c.Stopped():
                self._stops += 1
                _require(not self._states, LEAVES_NOTHING, f"it stopped beside {self._states}")

    def check_settled(self) -> None:
        if self._stopping:
            return
        if self._is_serving():
            waiting = [call.id for call in self.calls if not call.ended and call.group is None]
            _require(not waiting, NEVER_HANGS, f"calls {waiting} wait beside a ready group")
        elif self._current is None:
            _require("ready" not in self._standbys(), TAKES_OVER_AT_ONCE, str(self._states))

    def check_recovered(self) -> None:
        if not self._stopping:
            spares = [state for state in self._standbys() if state in ("ready", "parked")]
            whole = self._is_serving() and len(spares) == self._standby == len(self._states) - 1
            _require(whole, NEVER_HANGS, f"long after the last fault there are {self._states}")
            _require(len(self._keeping) <= 1, LEAVES_NOTHING, f"{self._keeping} keep their tensors")
        self._require_answers()

    def check_end(self) -> None:
        _require(self._stops == 1, NEVER_HANGS, f"it stopped {self._stops} times")
        _require(not self._keeping, LEAVES_NOTHING, f"{self._keeping} keep their tensors")
        self._require_answers()

    def _failed(self, id: int, started: list[int]) -> None:
        if id == self._current:
            self._current = None
            self._charged += all(self.calls[call].runs < 2 for call in started)
            self._fatal.update(call for call in started if self.calls[call].runs >= 2)
        for call in self.calls:
            if call.group == id and not call.ended:
                call.overtaken |= self._workers[id] != self._worker
                # One that may not run again is answered when its group has ended.
                spent = call.runs > min(call.retries, MOST_FAILURES - 1) or call.withdrawn
                call.group, call.since = id if spent else None, self._clock.now
        self._states[id] = "failed"

    def _check_send(self, call: SimCall, id: int) -> None:
        _require(id == self._current and self._is_serving(), LOSES_NO_WORK, f"{id} got a call")
        _require(call.group is None and not call.ended, REPEATS_WITH_LEAVE, f"{call} was sent")
        call.group = id
        if not (call.runs or call.overtaken):
            later = self._last_sent.get(id, -1)
            _require(call.id > later, KEEPS_CALLS_IN_ORDER, f"{call} came after call {later}")
            self._last_sent[id] = call.id

    def _check_refusal(self, call: SimCall, why: str) -> None:
        reasons = {
            "overdue": self._clock.now >= call.since + call.patience and not self._is_serving(),
            "failed": call.runs > min(call.retries, MOST_FAILURES - 1),
            "stopped": self._stopping,
        }
        _require(reasons[why] or call.withdrawn, LOSES_NO_WORK, f"{call} was refused as {why}")
        self._end(call)

    def _check_idle(self, id: int) -> None:
        running = [call.id for call in self.calls if call.group == id and not call.ended]
        _require(self._stopping or not running, LOSES_NO_WORK, f"{id} was stopped with {running}")

    def _end(self, call: SimCall) -> None:
        _require(not call.ended, LOSES_NO_WORK, f"{call} was answered twice")
        call.ended = True

    def _require_reaped(self, needs_room: bool) -> None:
        in_the_way = needs_room and "failed" in self._states.values()
        _require(not in_the_way, SPARES_THE_HEALTHY, "a start began beside a failed group")

    def _require_answers(self) -> None:
        unanswered = [call.id for call in self.calls if not call.ended]
        _require(not unanswered, NEVER_HANGS, f"calls {unanswered} have no answer")
        _require(self.replacing is None, NEVER_HANGS, "replace() has no answer")

    def _is_serving(self) -> bool:
        return self._current is not None and self._states.get(self._current) == "ready"

    def _standbys(self) -> list[str]:
        spare = (id for id in self._states if id not in self._promoted)
        return [self._states[id] for id in spare if self._workers[id] == self._worker]
