"""Gathers the fates of a job's ranks once some have ended, and reports a failure among them."""

from collections.abc import Callable

from ...diagnosis import blame, rules
from ...diagnosis.evidence import Verdict
from ...diagnosis.questions import Depth
from ..messages import Presence
from .arrivals import ArrivalMonitor
from .hosts import JobHosts
from .losses import STAGE, Loss, find_loss
from .reporter import JobReporter

#: A host that went out of sight this recently is why ranks have lost their peers.
_JUST_LOST = 60.0


class LossMonitor:
    def __init__(
        self,
        hosts: JobHosts,
        arrivals: ArrivalMonitor,
        reporter: JobReporter,
        now: Callable[[], float],
    ) -> None:
        self._hosts, self._roster, self._arrivals = hosts, hosts.roster, arrivals
        self._reporter, self._now = reporter, now
        self._failing_since: float | None = None

    @property
    def is_failing(self) -> bool:
        """Whether a failure is known, and the fates of further ranks are awaited."""
        return self._failing_since is not None

    async def check(self, *, is_last_chance: bool = False) -> None:
        roster = self._roster
        has_news = not self._reporter.is_reported and (roster.departures or self._silent_host())
        if not has_news or (loss := await self._find(Depth.PROCFS)) is None:
            self._failing_since = None
            return
        if self._failing_since is None:
            self._failing_since = self._now()
        if (
            roster.has_all_ended
            or is_last_chance
            or self._now() - self._failing_since >= loss.patience
        ):
            loss = await self._find(Depth.LIVE)
            self._failing_since = None
            if loss and (verdict := self._decide(loss.facts)):
                self._reporter.report(verdict)

    async def _find(self, depth: Depth) -> Loss | None:
        evidence, roster = await self._hosts.look(depth, brisk=True), self._roster
        evidence |= roster.final_evidence  # Some may have ended during the look.
        running = roster.having(Presence.RUNNING)
        return find_loss(roster.departures, running, evidence, roster.hosts, self._silent_host())

    def _decide(self, facts: rules.FailureFacts) -> Verdict | None:
        """None if the cause lies with ranks that we have never seen, whose own observer knows."""
        if misnumbering := self._arrivals.misnumbering():
            return misnumbering
        has_only_victims = facts.weight == blame.Weight.VICTIM and not facts.left
        if not (has_only_victims and self._roster.expects_more):
            return rules.decide(facts)
        is_awaited = self._arrivals.are_awaited(facts.evidence)
        return self._arrivals.verdict(facts.evidence) if is_awaited else None

    def _silent_host(self) -> Verdict | None:
        now, names = self._now(), self._roster.hosts
        lost = [rank for rank, at in self._roster.unseen_at.items() if now - at < _JUST_LOST]
        if not lost:
            return None
        ranks = tuple(sorted(rank for rank in lost if names[rank] == names[lost[0]]))
        return blame.from_silence(names[lost[0]], None, ranks, STAGE, "its observer has gone too")
