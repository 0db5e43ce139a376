"""Faults, and the hook that fires them on a rank."""

import ctypes
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from ..model.errors import SpecError
from ..model.spec import MAX_RANKS, check_choice, check_count, check_seconds
from ..model.text import printable
from ..protocol.messages import Action, Step
from ..rank.context import RankContext

FaultKind = Literal["raise", "exit", "kill", "segfault", "hang", "stop", "slow"]
KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
#: These affect a whole process, not just the rank's thread.
PROCESS_KINDS = ("exit", "kill", "segfault", "stop")
_NAP = 0.02


class InjectedError(RuntimeError):
    """What a `raise` fault raises, unless it was given an error of its own."""


@dataclass
class Fault:
    """Something of this `kind` that goes wrong on one `rank`. Raises `SpecError` for a bad field.

    It fires just before a `phase` (a start-up phase, or "close"), or before the `nth` run of the
    method or function named `call`. "slow" takes `seconds`, "exit" an `exit_code` and "raise" an
    `error`. `fired` says whether it did, in the latest group that it was given to.
    """

    kind: FaultKind
    _: KW_ONLY
    rank: int = 0
    phase: str | None = None
    call: str | None = None
    nth: int = 1
    seconds: float = 1.0
    exit_code: int = 0
    error: BaseException | None = None
    fired: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("a fault's kind", self.kind, KINDS)
        check_count("a fault's rank", self.rank, 0, MAX_RANKS - 1)
        check_count("a fault's nth", self.nth, 1, 2**63)
        check_count("a fault's exit_code", self.exit_code, 0, 255)
        check_seconds("a fault's seconds", self.seconds, zero=True)
        if (self.phase is None) == (self.call is None):
            raise SpecError("a fault needs either phase= or call=, and not both")
        place = self.call if self.phase is None else self.phase
        if not (isinstance(place, str) and place):
            raise SpecError(f"a fault's phase or call must be a name, not {place!r}")
        if self.phase is not None and self.nth != 1:
            raise SpecError("a fault's nth is for calls: a phase runs once")
        if self.error is not None and not isinstance(self.error, BaseException):
            raise SpecError(f"a fault's error must be an exception object, not {self.error!r}")
        if self.error is not None and self.kind != "raise":
            raise SpecError(f"a fault's error is for the kind 'raise', not {self.kind!r}")

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """From `KIND:RANK:PHASE`, such as `segfault:2:warmup`, or `KIND:RANK:call:NAME`."""
        match text.split(":", 3):
            case [kind, rank, "call", name] if _is_number(rank):
                return cls(kind, rank=int(rank), call=name)  # type: ignore[arg-type]
            case [kind, rank, phase] if _is_number(rank):
                return cls(kind, rank=int(rank), phase=phase)  # type: ignore[arg-type]
        raise SpecError(f"a fault is written KIND:RANK:PHASE or KIND:RANK:call:NAME, not {text!r}")

    def __str__(self) -> str:
        place = f"phase {self.phase}" if self.call is None else f"call {self.call}"
        time = f" (run {self.nth})" if self.nth > 1 else ""
        return printable(f"{self.kind} on rank {self.rank} in {place}{time}")


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def announcement(index: int, fault: Fault) -> str:
    """The notice that a rank sends before the fault fires."""
    return f"injected fault {index + 1}: {fault}"


class FaultHook:
    """The hook that each rank runs before every step."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        self._faults = tuple(faults)
        self._runs: Counter[tuple[str | None, str | None]] = Counter()

    def __call__(self, ctx: RankContext, step: Step) -> None:
        place = _place(step)
        self._runs[place] += 1
        for index, fault in enumerate(self._faults):
            here = fault.rank == ctx.rank and (fault.phase, fault.call) == place
            if here and fault.nth == self._runs[place]:
                ctx._notice(announcement(index, fault))
                _fire(fault)


def _place(step: Step) -> tuple[str | None, str | None]:
    """The `phase` and `call` of the faults that aim at this step."""
    if step.action in (Action.SETUP, Action.PHASE):
        return step.name, None
    if step.action in (Action.CALL, Action.OPEN, Action.SCRIPT):
        return None, step.name
    return "close" if step.action == Action.CLOSE else None, None


def _fire(fault: Fault) -> None:
    match fault.kind:
        case "raise":
            raise fault.error or InjectedError(f"injected: {fault}")
        case "exit":
            os._exit(fault.exit_code)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        case "stop":
            # At this thread, which a signal to the process might let run on for a moment.
            signal.raise_signal(signal.SIGSTOP)
        case "hang":
            injected_delay(float("inf"))
        case "slow":
            injected_delay(fault.seconds)


def injected_delay(seconds: float) -> None:
    """Sleeps in short naps, so that an exception can be raised in a hosted rank's thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _NAP))
