"""Compares a watched job's ranks while they run, and once more when they end."""

from ...diagnosis import blame
from ...diagnosis.agreement.comparison import MOST_QUESTIONS, Comparison
from ...diagnosis.agreement.findings import Disagreement
from ...diagnosis.questions import Depth
from ..messages import Presence
from .hosts import JobHosts
from .losses import STAGE
from .reporter import JobReporter


class MismatchMonitor:
    def __init__(self, hosts: JobHosts, reporter: JobReporter) -> None:
        self._hosts, self._roster, self._reporter = hosts, hosts.roster, reporter
        self._comparison, self._departures = Comparison(), 0

    async def check(self) -> None:
        """A rank that has just ended is compared to its end, since its observer is about to go."""
        roster, comparison = self._roster, self._comparison
        if not self._may_compare():
            return
        is_last, self._departures = (
            len(roster.departures) > self._departures,
            len(roster.departures),
        )
        has_ended = not roster.having(Presence.RUNNING)
        for asked in range(MOST_QUESTIONS):
            wanted = comparison.wanted(is_last=is_last)
            evidence = await self._hosts.look(Depth.DIGESTS, wanted=wanted)
            disagreement, oddities = comparison.observe(evidence, has_ended=has_ended)
            for each in oddities:
                self._reporter.say(each.message, *each.details)
            if disagreement:
                await self._fail(disagreement)
            is_open = comparison.has_more_to_read or (comparison.is_behind and not asked)
            if not (comparison.is_in_doubt or (is_last and is_open)):
                return

    def _may_compare(self) -> bool:
        """Not after a failure, nor while some ranks may be those of another attempt or group."""
        roster = self._roster
        members = roster.holders.values()
        if self._reporter.is_reported or any(each.error or each.status for each in members):
            return False
        if roster.is_complete:
            return True
        # A short job may be over before all of its ranks are seen to run at once.
        return roster.has_all_ended and len({(each.size, each.turn) for each in members}) == 1

    async def _fail(self, disagreement: Disagreement) -> None:
        evidence = await self._hosts.look(Depth.LIVE, brisk=True)
        verdict = disagreement.verdict(evidence, self._roster.size)
        goes_on = bool(self._roster.having(Presence.RUNNING))
        placed = blame.place(verdict, STAGE, self._roster.hosts, evidence)
        self._reporter.report(placed, is_fatal=goes_on)
        if goes_on:
            self._reporter.end_job(())
