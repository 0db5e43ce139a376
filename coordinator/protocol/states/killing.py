"""The last state: every host kills and reaps. Nothing heard now is evidence."""

import math
from signal import SIGTERM

from ...diagnosis.endings import Ending, describe_endings
from ...diagnosis.evidence import Verdict
from ...diagnosis.hangs.deadlock import held_up
from ...diagnosis.hangs.waits import Waits
from ...model.errors import FailureKind
from .. import messages as m
from ..commands import Emit, Finish, Send
from .base import MachineState

#: Time for a rank that the exit of a peer has freed from a deadlock to show that it moves.
_SETTLE = 0.5


def _stuck_ranks(cause: Verdict) -> tuple[int, ...]:
    """After a deadlock, the ranks whose wait can't end while every other rank stays as it is."""
    if cause.kind not in (FailureKind.DEADLOCK, FailureKind.MISMATCH) or not cause.evidence:
        return ()
    return tuple(sorted(held_up(Waits(cause.evidence))))


class KillingState(MachineState):
    def enter(self, now: float, cause: Verdict | None) -> None:
        """Without a `cause` the group has closed, and only has to be swept up."""
        group = self.group
        grace = group.grace if cause else 0.0
        self._deadline = now + grace + m.REAP_LIMIT + 2
        self._swept: set[int] = set()
        self._survivors: list[int] = []
        self._endings: list[Ending] = []
        #: The hosts whose remaining ranks are all stuck, and when the grace ends if that lasts.
        self._only_stuck: set[int] = set()
        self._give_up_at = math.inf
        self._cut_short = False
        group.current = self
        stuck = _stuck_ranks(cause) if cause and grace else ()
        self._kill(m.Kill(grace, cause is None, group.stop_signal or SIGTERM, stuck))

    @property
    def wake_at(self) -> float:
        return min(self._deadline, self._give_up_at)

    def skip_grace(self, now: float) -> None:
        self._cut_short, self._give_up_at = True, math.inf
        self._kill(m.Kill(0.0, clean=False))

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        if isinstance(message, m.Swept):
            self._swept.add(host)
            self._survivors += message.survivors
            self._endings += message.endings
            self.lost(now, host, "it has swept up")
        elif isinstance(message, m.OnlyStuck) and message.holds != (host in self._only_stuck):
            self._only_stuck ^= {host}
            self._review_grace(now)

    def lost(self, now: float, host: int, why: str) -> None:
        del self.group.members.heard[host]
        self._review_grace(now)
        if not self.group.members.heard:
            self._finish()

    def tick(self, now: float) -> None:
        if now >= self._deadline:
            self._finish()
        elif now >= self._give_up_at:
            self.skip_grace(now)

    def _review_grace(self, now: float) -> None:
        """It is idle time once no rank is left anywhere that could use it, or free one to."""
        idle = self._only_stuck.issuperset(self.group.members.heard) and not self._cut_short
        self._give_up_at = now + _SETTLE if idle else math.inf

    def _tell_endings(self) -> None:
        """Always after a signal. After a failure, only if work may have been lost."""
        group, endings = self.group, self._endings
        if endings and (group.stop_signal or any(each.may_have_lost_work for each in endings)):
            grace = None if self._cut_short else group.grace
            text = describe_endings(endings, group.stop_signal or SIGTERM, grace)
            group.out(Emit("notice", "close", None, text))

    def _kill(self, kill: m.Kill) -> None:
        self.group.out(Send(self.group.members.hosts_of(), kill))
        if not self.group.members.heard:
            self._finish()

    def _finish(self) -> None:
        group = self.group
        self._tell_endings()
        group.current, group.finished = MachineState(group), True
        group.state = "failed" if group.state == "failed" else "closed"
        broken = (host for host in range(len(group.members.host_names)) if host not in self._swept)
        group.out(Finish(tuple(self._survivors), tuple(broken)))
