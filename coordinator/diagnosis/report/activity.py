"""What the coordinator knows of a live group without asking its ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...model.text import name_ranks, printable, shorten
from ..hangs.stragglers import Straggler


class Activity(NamedTuple):
    group: str
    #: As in `Status`.
    state: str
    phase: str
    size: int
    #: The oldest call, if the group is in one; how many wait behind it; and whether it is a script.
    call: str | None = None
    queued: int = 0
    is_script: bool = False
    #: For how long that call, or the phase, has run.
    seconds: float | None = None
    #: Whom or what the group has been waiting for, or why it has failed.
    note: str = ""
    stragglers: tuple[Straggler, ...] = ()
    #: By rank, as far as they are known.
    hosts: Mapping[int, str] = {}
    #: Hosts may share a name and not a clock, so this has their numbers.
    agents: Mapping[int, int] = {}
    pids: Mapping[int, int] = {}
    waited: Mapping[int, float] = {}
    #: A supervisor keeps it in reserve; and its start waits ahead of `phase`.
    standby: bool = False
    parked: bool = False
    #: As in `Status`.
    all_reduce_share: float | None = None

    @property
    def doing(self) -> str:
        """`in call 'step' for 20 s, with 2 more queued`."""
        if self.state in ("failed", "closed"):
            return self.state
        if self.parked:
            what = f"parked before phase {self.phase!r}"
        elif self.call is None:
            what = "idle" if self.phase == "idle" else f"in phase {self.phase!r}"
        else:
            what = "running its script" if self.is_script else f"in call {shorten(self.call, 60)!r}"
        age = "" if self.seconds is None else f" for {duration(self.seconds)}"
        queued = f", with {self.queued} more queued" if self.queued else ""
        return printable("on standby, " * self.standby + what + age + queued)

    def summary(self) -> dict[str, Any]:
        """JSON-ready, and as small for a large group as for any."""
        slow = [each.rank for each in self.stragglers if self.call is not None]
        remark = self.note or (f"held back by {name_ranks(slow)}" if slow else "")
        call = {"name": self.call, "seconds": self.seconds, "queued": self.queued}
        ready = self.state == "ready"
        return {
            "group": self.group,
            "size": self.size,
            "state": "standby" if self.standby and (self.parked or ready) else self.state,
            "phase": self.phase,
            "call": None if self.call is None else call,
            "doing": "; ".join(filter(None, (self.doing, printable(remark)))),
        }


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
