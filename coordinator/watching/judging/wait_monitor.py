"""Samples how long a job's ranks wait, looks closer when they stand still, and acts on that."""

import math
from collections.abc import Callable, Collection

from ...diagnosis import blame
from ...diagnosis.evidence import WHOLE_JOB, AllEvidence, Evidence, Verdict
from ...diagnosis.hangs.explain import explain
from ...diagnosis.hangs.stragglers import WaitSample
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.judge import Findings, Judge, describe_holdup
from ...diagnosis.operations import WaitTotals
from ...diagnosis.questions import Depth
from ...diagnosis.reminders import Work
from ...model.spec import Timeouts
from ...model.text import name_ranks, shorten
from ..messages import Presence
from . import usual_waits
from .arrivals import ArrivalMonitor
from .hosts import JobHosts
from .losses import STAGE
from .reporter import JobReporter

#: A wait of this age has the ranks looked at. Without one, they are every so often.
_LONG_WAIT, _EVERY_SO_OFTEN = 0.25, 10.0
#: From the first look at a wait to the first reminder, by what the awaited rank does.
_FIRST_REMINDER, _WHILE_IT_COMPUTES, _WHILE_IT_COMPILES = 3.4, 6.0, 50.0
#: A look may miss the compiler, between two graphs or in a very deep stack, for this long.
_STILL_COMPILING = 3.0
#: A rank that has used this many seconds of CPU since the last look computes.
_COMPUTING = 0.1


class WaitMonitor:
    def __init__(
        self,
        hosts: JobHosts,
        arrivals: ArrivalMonitor,
        reporter: JobReporter,
        now: Callable[[], float],
        stall: float,
    ) -> None:
        self._hosts, self._roster, self._arrivals = hosts, hosts.roster, arrivals
        self._reporter, self._now, self._stall = reporter, now, stall
        self.judge = Judge(Timeouts.deadlock, stall, first_reminder=_FIRST_REMINDER)
        #: By rank, at the last sample.
        self.totals: dict[int, WaitTotals] = {}
        self._cpu_seconds: dict[int, float] = {}
        self._looked_at, self._compiled_at = now(), -math.inf
        #: No rank waited at the last look, and none has completed anything since.
        self._is_at_rest = False

    async def check(self) -> None:
        earlier = self.totals
        await self._sample()
        moved = [
            rank not in earlier or each.completions != earlier[rank].completions
            for rank, each in self.totals.items()
        ]
        is_waiting = any(each.longest_wait >= _LONG_WAIT for each in self.totals.values())
        # On a GPU a wait is only queued, so a rank that has stopped moving may be in one.
        self._is_at_rest &= not (is_waiting or any(moved))
        is_moving = bool(moved) and all(moved) and not is_waiting
        if is_moving:
            self._note_progress()
        if not (is_moving or self._is_at_rest) or self._now() - self._looked_at >= _EVERY_SO_OFTEN:
            await self._look()

    async def _sample(self) -> None:
        """Reads only the logs' totals, which costs the ranks nothing."""
        evidence, roster = await self._hosts.look(Depth.TOTALS), self._roster
        self.totals = {rank: seen.totals for rank, seen in evidence.items() if seen.totals}
        if len(self.totals) == roster.size and not (
            roster.departures or self._reporter.is_reported
        ):
            for straggler in self.judge.observe_totals(self._now(), WaitSample(self.totals, 0, 0)):
                self._reporter.say(straggler.describe())

    def _note_progress(self) -> None:
        if self._reporter.has_reported_a_living_job and not self._roster.departures:
            self._reporter.job_has_gone_on()
        elif not self._reporter.is_reported:
            self._reporter.note = ""

    async def _look(self) -> None:
        left, holders = self._roster.gone_for_good, dict(self._roster.holders)
        in_doubt = self._roster.final_evidence.keys() - left
        answers = await self._hosts.look(Depth.LIGHT)
        if any(self._roster.holders[rank].key != each.key for rank, each in holders.items()):
            return  # Some of it may be about the process that had that number before.
        in_doubt |= self._arrivals.of_another_group(answers)
        evidence = {rank: seen for rank, seen in answers.items() if rank not in in_doubt}
        self._looked_at = now = self._now()
        living = [seen for rank, seen in evidence.items() if rank not in left]
        if any(seen.is_gone for seen in living):
            return  # It has just died, and its observer is about to say how.
        if all(seen.is_halted for seen in living):  # The whole job is suspended.
            self.judge.forget_waits()
            return
        # A rank of which nothing is known may do anything, so no proof rests on it.
        everyone = {r: evidence.get(r) or Evidence(r, "S", 0.0) for r in range(self._roster.size)}
        found = self.judge.observe(now, everyone, left)
        waiting = {rank for rank in evidence if found.waits.of(rank)}
        self._is_at_rest = not waiting
        cpu_before, self._cpu_seconds = self._cpu_seconds, {s.rank: s.cpu_seconds for s in living}
        is_starting = self._arrivals.check_missing(now, evidence, is_waiting=bool(waiting))
        if found.stuck:
            # Beside a rank that is at work, some of the waits may yet end.
            is_hopeless = found.deadlock and len(waiting) + len(left) == len(everyone)
            await self._fail(found.deadlock, waiting if is_hopeless else ())
        elif not (is_starting or self._reporter.is_reported):
            self._reporter.note = ""
            if waiting and not usual_waits.waits_for_requests(found.waits):
                await self._speak_of_waits(found, [seen.rank for seen in living], cpu_before)

    async def _speak_of_waits(
        self, found: Findings, living: list[int], cpu_before: dict[int, float]
    ) -> None:
        holdups = self.judge.holdups(Work(WHOLE_JOB, "", living, living))
        self._reporter.note = f"waiting for {name_ranks(holdups)}" if holdups else ""
        used = [self._cpu_seconds.get(rank, 0) - cpu_before.get(rank, 0) for rank in holdups]
        patience = _WHILE_IT_COMPUTES if min(used, default=0) > _COMPUTING else 0.0
        if holdups and all(usual_waits.compiles(found.waits.evidence[rank]) for rank in holdups):
            self._compiled_at = self._now()
        if self._now() - self._compiled_at < _STILL_COMPILING:
            patience = _WHILE_IT_COMPILES
        for _, seconds in found.reminders:
            if seconds >= patience:
                await self._remind(seconds)

    async def _look_closely(self) -> AllEvidence:
        """With stacks and sources, and without the ranks that may be another group's."""
        evidence, roster = await self._hosts.look(Depth.LIVE), self._roster
        doubtful = self._arrivals.of_another_group(evidence)
        doubtful |= set() if roster.is_complete else roster.having(Presence.MOVED_ON)
        return {rank: seen for rank, seen in evidence.items() if rank not in doubtful}

    async def _remind(self, seconds: float) -> None:
        waits, left = Waits(await self._look_closely()), self._roster.final_evidence.keys()
        if any(map(waits.of, waits.evidence)):
            line, details = describe_holdup(waits, waits.evidence.keys() - left)
            headline = f"no progress for {seconds:.0f} s; {line}"
            self._reporter.say(headline, *self._out_of_sight(waits.evidence), *details)

    async def _fail(self, deadlock: Verdict | None, stuck: Collection[int]) -> None:
        """For a deadlock, or without one for a stall."""
        if not self._reporter.is_reported:
            evidence = await self._look_closely()
            placed = deadlock and blame.place(deadlock, STAGE, self._roster.hosts, evidence)
            if (verdict := placed or self._stalled(evidence)) is None:
                return
            self._reporter.report(verdict, is_fatal=True)
        self._reporter.end_job(stuck)

    def _stalled(self, evidence: AllEvidence) -> Verdict | None:
        """None if the wait has ended since the last look."""
        if not any(map(Waits(evidence).name, evidence)) and not any(
            seen.log and seen.log.other_waits for seen in evidence.values()
        ):
            return None
        if self._arrivals.are_awaited(evidence):
            verdict = self._arrivals.verdict(evidence)
        else:
            unfinished = evidence.keys() - self._roster.final_evidence.keys()
            found = explain(evidence, unfinished, STAGE.phase, overdue=True)
            found = found._replace(details=(*self._out_of_sight(evidence), *found.details))
            verdict = blame.place(found, STAGE, self._roster.hosts, evidence)
        fact = f"no operation has completed for {self._stall:g} s, which is the limit of a stall"
        return verdict._replace(details=(fact, *verdict.details))

    def _out_of_sight(self, evidence: AllEvidence) -> list[str]:
        unseen = [rank for rank in range(self._roster.size) if rank not in evidence]
        hosts = ", ".join(sorted(set(filter(None, map(self._roster.hosts.get, unseen)))))
        where = f", on {shorten(hosts, 80)}" if hosts else ""
        return [f"nothing is heard of {name_ranks(unseen)}{where}"] if unseen else []
