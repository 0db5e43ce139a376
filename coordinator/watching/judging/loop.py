"""The judge of a watched job: it hears every host, runs the monitors, and answers queries."""

import asyncio
import json
from collections.abc import Sequence

from ...diagnosis.questions import INSPECTION_TAIL, Depth, Inspected, sampling_interval
from ...diagnosis.report.activity import Activity
from ...diagnosis.report.inspection import Inspection
from ...system import log
from ...system.clock import AwakeClock
from ...system.executors import until_set
from ...wire.queries import FORMS
from ..link import GREETING_LIMIT, ObserverLink
from ..messages import (
    Arrival,
    JobMember,
    LiveAnswer,
    LiveQuery,
    ObserverHello,
    Presence,
    Remark,
    StoreAddress,
)
from .arrivals import ArrivalMonitor
from .hosts import Follower, JobHosts, OwnHost
from .loss_monitor import LossMonitor
from .mismatch_monitor import MismatchMonitor
from .reporter import JobReporter
from .roster import RankRoster
from .wait_monitor import WaitMonitor

#: Between two checks of a job that is ending.
_WHILE_ENDING = 0.05
#: A longer gap than this is time in which the judge was frozen, and its job most likely too.
_LONGEST_GAP = 4.0
#: How long the judge stays for other hosts once its own ranks have ended.
_LINGER = 1.8


class JudgingLoop:
    def __init__(
        self, own: OwnHost, arrival: Arrival, inherited: Sequence[JobMember] | None = None
    ) -> None:
        """A successor has `inherited` what the last judge knew of ranks that will not rejoin."""
        self._own, self._arrival = own, arrival
        self._now = AwakeClock(_LONGEST_GAP)
        self._news = asyncio.Event()
        #: Set once the roster is complete.
        self.has_all = asyncio.Event()
        self.roster = roster = RankRoster(own.job.complete_as)
        self.hosts = JobHosts(own, roster)
        self._reporter = reporter = JobReporter(own, self.hosts, kills=arrival.settings.kill)
        sees_all_hosts = arrival.store == StoreAddress() or inherited is not None
        self.arrivals = ArrivalMonitor(roster, reporter, sees_all_hosts=sees_all_hosts)
        self._make_monitors()
        for member in (*(inherited or ()), *own.members):
            roster.update(0, member)
        for observer in {member.observer for member in inherited or ()} - {own.name}:
            roster.lose(0, observer)

    def hear(self, message: JobMember | Remark) -> None:
        if isinstance(message, Remark):
            self._reporter.say_once(message.topic, message.message)
            return
        self.roster.update(self._now(), message)
        log.debug("a rank has changed", judge=self._own.name, member=message._replace(final=None))
        has_departed = message.presence != Presence.RUNNING or message.error is not None
        is_last = self.roster.is_complete and not self.has_all.is_set()
        if is_last:
            self.has_all.set()
        # At once, since the next group's ranks may be near, and a scheduler may end this host.
        if is_last or (has_departed and message.observer == self._own.name):
            self.hosts.share_state(is_reported=self._reporter.is_reported)
        if has_departed:
            self._news.set()

    async def run(self) -> None:
        """Returns when this host's ranks have ended, and what that means has been said."""
        needed_at = self._now()
        while True:
            self._news.clear()
            await self._check()
            is_empty = self._own.is_empty.is_set()
            if not is_empty:
                needed_at = self._now()
            elif self.roster.has_all_ended or self._now() - needed_at >= _LINGER:
                break
            pause = sampling_interval(self.roster.size)
            is_ending = is_empty or self._losses.is_failing
            await until_set(self._news, _WHILE_ENDING if is_ending else pause)
        await self._losses.check(is_last_chance=True)
        await self._mismatches.check()
        self.hosts.share_state(is_reported=self._reporter.is_reported)
        await self.hosts.part()

    async def serve(self, link: ObserverLink) -> None:
        """Takes another host's observer into the job, for as long as it stays."""
        messages = link.messages()
        first = await asyncio.wait_for(anext(messages, None), GREETING_LIMIT)
        if not (isinstance(first, ObserverHello) and self.hosts.is_open):
            return
        is_of_another_job = self.roster.is_complete and first.group != self._own.job.group
        if is_of_another_job or first.observer in (self._own.name, *self.hosts.followers):
            return
        contact = first.contact._replace(address=link.address)
        follower = Follower(first.observer, link, contact, first.wants_report)
        self.hosts.followers[follower.name] = follower
        link.send(self._own.job)
        answering: asyncio.Task[None] | None = None
        try:
            async for message in messages:
                if isinstance(message, Inspected):
                    follower.hear(message)
                elif isinstance(message, JobMember):
                    self.hear(message._replace(observer=follower.name))
                elif isinstance(message, Remark):
                    self.hear(message)
                elif isinstance(message, LiveQuery) and message.form in FORMS:
                    answering = asyncio.create_task(self._relay(link, message, answering))
        finally:
            del self.hosts.followers[follower.name]
            follower.hang_up()
            self.roster.lose(self._now(), follower.name)
            self._news.set()

    async def answer(self, form: str) -> bytes:
        """For `ps` and `inspect`."""
        if form == "summary":
            return json.dumps(self._activity().summary()).encode()
        tail = None if form == "trace" else INSPECTION_TAIL
        evidence = await self.hosts.look(Depth.LIVE, brisk=True, tail=tail)
        return Inspection(evidence, self._activity())._render(form)

    async def _relay(
        self, link: ObserverLink, query: LiveQuery, earlier: "asyncio.Task[None] | None"
    ) -> None:
        """Answers a follower's queries one after the other."""
        if earlier:
            await earlier
        with log.ignoring("answer a query", Exception):
            link.send(LiveAnswer(query.id, await self.answer(query.form)))

    def _make_monitors(self) -> None:
        parts = self.hosts, self.arrivals, self._reporter, self._now
        self._losses = LossMonitor(*parts)
        self._waits = WaitMonitor(*parts, self._arrival.settings.stall)
        self._mismatches = MismatchMonitor(self.hosts, self._reporter)
        self._replacements = self.roster.replacements

    async def _check(self) -> None:
        if self.roster.replacements != self._replacements:  # The launcher has started over.
            self._reporter.start_over()
            self._make_monitors()
        emptied = self.hosts.emptied()
        await self._losses.check()
        if not self._losses.is_failing:
            await self._mismatches.check()
        self.hosts.dismiss(emptied)
        if not self._losses.is_failing and self.roster.having(Presence.RUNNING):
            self.arrivals.check_numbers(self._now())
            if self.roster.agrees_on_its_size:
                await self._waits.check()
        self.hosts.share_state(is_reported=self._reporter.is_reported)

    def _activity(self) -> Activity:
        roster, observers = self.roster, dict[str, int]()
        for member in roster.holders.values():
            observers.setdefault(member.observer, len(observers))
        return Activity(
            self._own.job.group,
            "starting" if roster.expects_more else "ready",
            "call",
            roster.size,
            call="script",
            is_script=True,
            seconds=self._now(),
            note=self._reporter.note,
            stragglers=self._waits.judge.stragglers,
            hosts=roster.hosts,
            agents={rank: observers[member.observer] for rank, member in roster.holders.items()},
            pids={rank: member.pid for rank, member in roster.holders.items()},
            waited={rank: totals.seconds for rank, totals in self._waits.totals.items()},
        )
