"""When a failed group is started again, under a supervisor and under `coordinator run`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.errors import SpecError
from ..model.spec import check_count, check_seconds
from ..model.text import nearest

_MOST_STANDBYS = 8


class RestartDecision(NamedTuple):
    """Whether another group starts, why, and after how many seconds."""

    restarts: bool
    reason: str
    delay: float = 0


GIVE_UP = RestartDecision(False, "no restarts are left")


@dataclass(frozen=True)
class RestartPolicy:
    """The limits on restarts. They mean what `Supervisor`'s arguments of the same names do."""

    max_restarts: float
    backoff: float
    max_backoff: float
    reset_after: float

    def __post_init__(self) -> None:
        if self.max_restarts != math.inf:
            check_count("max_restarts", self.max_restarts, 0, 10**9)
        check_seconds("reset_after", self.reset_after)
        for name in ("backoff", "max_backoff"):
            check_seconds(name, getattr(self, name), zero=True)
            if math.isinf(getattr(self, name)):
                raise SpecError(f"{name} must be finite, or a restart might never come")

    def in_a_row(self, before: int, ready_for: float) -> int:
        """The failures in a row, now that a group has failed after `ready_for` seconds."""
        return 1 if ready_for >= self.reset_after else before + 1

    def decide(self, in_a_row: int) -> RestartDecision:
        """What follows that many failures in a row."""
        if in_a_row > self.max_restarts:
            return GIVE_UP
        # One crash says nothing about the next start, and callers are waiting.
        backoff = 0 if in_a_row == 1 else self.backoff * 2.0 ** min(in_a_row - 2, 64)
        reason = f"restart {in_a_row} of {self.max_restarts}"
        return RestartDecision(True, reason, min(backoff, self.max_backoff))


def check_standby(standby: int, before: str | None, phases: Sequence[str]) -> None:
    """`phases` are those after `launch`."""
    check_count("standby", standby, 0, _MOST_STANDBYS)
    if before is not None and not standby:
        raise SpecError("standby_before needs a standby: set standby to 1")
    if before is not None and before not in phases:
        hint = nearest(str(before), phases) or f" (one of: {', '.join(phases)})"
        raise SpecError(f"standby_before must name a phase after launch, not {before!r}{hint}")
