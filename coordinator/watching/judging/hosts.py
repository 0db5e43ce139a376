"""The judge's view of the job's hosts: its own, and those whose observers follow it."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Protocol

from ...diagnosis.digests import Wanted
from ...diagnosis.evidence import Evidence
from ...diagnosis.questions import Depth, Inspect, Inspected
from ..link import ObserverLink
from ..messages import Contact, Dismissed, JobMember, JobState, Presence, Remark, SaveReport
from .roster import RankRoster

#: For the hosts to answer. A light look waits a second for a silent rank, and a deep one three.
_LIMITS = {
    Depth.DIGESTS: 2.0,
    Depth.TOTALS: 2.0,
    Depth.PROCFS: 1.0,
    Depth.LIGHT: 2.0,
    Depth.LIVE: 4.0,
}
#: A large job's report has many megabytes, so only this many other hosts get a copy.
_MOST_COPIES = 8
_PARTING_LIMIT = 0.5


class OwnHost(Protocol):
    """The host of this observer."""

    name: str
    job: JobState
    remarks: list[Remark]
    #: Set once none of its ranks is running any more.
    is_empty: asyncio.Event

    @property
    def members(self) -> list[JobMember]: ...
    async def examine(self, request: Inspect) -> tuple[Evidence, ...]: ...
    def hear_judge(self, message: object) -> None: ...
    def say(self, text: str) -> None: ...


@dataclass(eq=False)
class Follower:
    """Another host's observer."""

    name: str
    link: ObserverLink
    contact: Contact
    wants_report: bool
    asked: dict[int, asyncio.Future[tuple[Evidence, ...]]] = field(default_factory=dict)
    #: It has let a question's time run out, and is not asked again until it has answered.
    is_behind: bool = False
    #: What it has been told of other hosts' ranks, as the successor.
    knows: dict[int, JobMember] = field(default_factory=dict)

    def hear(self, answer: Inspected) -> None:
        self.is_behind = False
        if (future := self.asked.get(answer.id)) and not future.done():
            future.set_result(answer.evidence)

    def hang_up(self) -> None:
        for number in self.asked:
            self.hear(Inspected(number, ()))

    async def examine(self, request: Inspect) -> tuple[Evidence, ...]:
        self.asked[request.id] = asyncio.get_running_loop().create_future()
        self.link.send(request)
        try:
            return await asyncio.wait_for(self.asked[request.id], _LIMITS[request.depth])
        except TimeoutError:
            self.is_behind = True
            return ()
        finally:
            del self.asked[request.id]


class JobHosts:
    def __init__(self, own: OwnHost, roster: RankRoster) -> None:
        self._own, self.roster = own, roster
        self.followers: dict[str, Follower] = {}
        #: False once this observer has stopped judging.
        self.is_open = True
        self._ids = itertools.count()

    async def look(
        self,
        depth: Depth,
        *,
        brisk: bool = False,
        tail: int | None = None,
        wanted: Wanted | None = None,
    ) -> dict[int, Evidence]:
        """Evidence on each rank whose observer answers, and the last on those that had ended."""
        request = Inspect(next(self._ids), depth, brisk, tail, wanted)
        holders, evidence = dict(self.roster.holders), self.roster.final_evidence
        asked: list[OwnHost | Follower] = [self._own]
        asked += (each for each in self.followers.values() if not each.is_behind)
        answers = await asyncio.gather(*(each.examine(request) for each in asked))
        for host, answer in zip(asked, answers, strict=True):
            for seen in answer:
                member = holders.get(seen.rank)
                if member and member.observer == host.name and (wanted or not member.final):
                    evidence[seen.rank] = seen
        return evidence

    def emptied(self) -> list[Follower]:
        """The followers whose ranks have all ended."""
        members = (*self.roster.holders.values(), *self.roster.strays.values())
        known = {member.observer for member in members}
        known -= {member.observer for member in members if member.presence == Presence.RUNNING}
        return [each for name, each in self.followers.items() if name in known]

    def dismiss(self, followers: list[Follower]) -> None:
        for follower in followers:
            follower.link.send(Dismissed())

    def tell_all(self, message: object) -> None:
        self._own.hear_judge(message)
        for follower in self.followers.values():
            follower.link.send(message)

    def save(self, report: bytes) -> None:
        self._own.hear_judge(message := SaveReport(report))
        wanting = (each for each in self.followers.values() if each.wants_report)
        for follower in itertools.islice(wanting, _MOST_COPIES):
            follower.link.send(message)

    def share_state(self, *, is_reported: bool) -> None:
        """Tells every host how the job stands, and the successor all that it could not ask for."""
        if not self.is_open:
            return
        roster, successor = self.roster, next(iter(self.followers.values()), None)
        contact = successor.contact if successor else None
        state = JobState(self._own.job.group, contact, roster.complete_as, is_reported)
        if state != self._own.job:
            self.tell_all(state)
        if successor is None:
            return
        for rank, member in roster.holders.items():
            comes_again = member.observer != self._own.name and member.presence == Presence.RUNNING
            if not comes_again and successor.knows.get(rank) is not member:
                successor.knows[rank] = member
                successor.link.send(member)

    def refer_to(self, judge: Contact) -> None:
        """Sends the followers on to another observer, which this one is to follow too."""
        self.is_open = False
        for follower in self.followers.values():
            follower.link.send(self._own.job._replace(successor=judge))
            follower.link.finish()

    async def part(self) -> None:
        """Lets the followers read our last messages before this process ends."""
        self.is_open = False
        links = [follower.link for follower in self.followers.values()]
        for link in links:
            link.finish()
        if links:
            closing = [asyncio.create_task(link.has_closed.wait()) for link in links]
            await asyncio.wait(closing, timeout=_PARTING_LIMIT)
