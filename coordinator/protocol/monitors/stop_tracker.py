"""Which processes a signal has stopped, and since when."""

from collections.abc import Mapping

from ...diagnosis.evidence import Verdict
from ...model.errors import FailureKind
from ...model.text import name_ranks
from ..members import Members
from ..messages import Heartbeat

_HINTS = ("Timeouts.heartbeat sets how long a process may stay stopped.",)


class StopTracker:
    """Time counts only up to a host's last word, since it may have been resumed since."""

    def __init__(self, members: Members, limit: float) -> None:
        self._members, self._limit = members, limit
        #: By host, and then by rank or by the name of a process of ours.
        self._since: dict[int, Mapping[int | str, float]] = {}

    def hear(self, now: float, host: int, beat: Heartbeat) -> None:
        since = self._since.pop(host, {})
        stopped: list[int | str] = [*beat.stopped, *beat.helpers]
        if stopped:
            self._since[host] = {who: since.get(who, now) for who in stopped}

    def ranks(self) -> Verdict | None:
        if ranks := sorted(who for _, who in self._for(self._limit) if isinstance(who, int)):
            summary = f"{name_ranks(ranks)} stopped by a signal for {self._limit:g} s"
            return Verdict(FailureKind.TIMEOUT, tuple(ranks), summary, hints=_HINTS)
        return None

    def helper(self, *, overdue: bool) -> Verdict | None:
        """The template or the store. Once a step is `overdue`, any length of time counts."""
        for host, who in self._for(0 if overdue else self._limit):
            if isinstance(who, str):
                summary = f"{who} on {self._members.host_names[host]} is stopped by a signal"
                return Verdict(FailureKind.TIMEOUT, (), summary, hints=_HINTS)
        return None

    def _for(self, seconds: float) -> list[tuple[int, int | str]]:
        return [
            (host, who)
            for host, stopped in self._since.items()
            for who, since in stopped.items()
            if self._members.heard[host] - since >= seconds
        ]
