"""An observer's role in its job: it judges, or it follows the observer that does.

Each begins as the judge of what it sees, so a job on one host needs no network. While ranks are
missing, it looks for the other hosts at the job's store. When the judge goes, the observer that it
has named takes over.
"""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Coroutine
from typing import Any

from ...diagnosis.questions import Inspect, Inspected
from ...system import log
from ...system.executors import until_set
from ...wire.acceptor import Acceptor
from ..judging.hosts import OwnHost
from ..judging.loop import JudgingLoop
from ..link import ObserverLink, greet
from ..messages import (
    Arrival,
    Contact,
    Dismissed,
    JobMember,
    LiveAnswer,
    LiveQuery,
    ObserverHello,
    Remark,
    StoreAddress,
)
from .meeting import MeetingPoint

#: The first pause lets the host's other ranks arrive. Later ones grow to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
#: For the judge to dismiss us or read our last messages, for it to answer a query, and for us to
#: succeed it.
_PARTING_LIMIT, _QUERY_LIMIT, _TAKEOVER_LIMIT = 1.0, 8.0, 5.0
_MOST_GREETING = 1024


class ObserverRole:
    def __init__(self, host: OwnHost, arrival: Arrival) -> None:
        self._host, self._arrival = host, arrival
        #: At most one of these two is set.
        self._judging: JudgingLoop | None = JudgingLoop(host, arrival)
        self._judge: ObserverLink | None = None
        self._has_taken_over, self._is_dismissed = asyncio.Event(), asyncio.Event()
        self._contact = Contact("", 0, os.urandom(16).hex())
        self._acceptor: Acceptor | None = None
        self._ids = itertools.count()
        self._queries: dict[int, asyncio.Future[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def tell_judge(self, message: JobMember | Remark) -> None:
        if self._judging:
            self._judging.hear(message)
        elif self._judge:
            self._judge.send(message)

    async def answer(self, form: str) -> bytes:
        """For `ps` and `inspect`, about the whole job."""
        if self._judging:
            return await self._judging.answer(form)
        number = next(self._ids)
        self._queries[number] = asyncio.get_running_loop().create_future()
        try:
            if self._judge:
                self._judge.send(LiveQuery(number, form))
            return await asyncio.wait_for(self._queries[number], _QUERY_LIMIT)
        finally:
            del self._queries[number]

    async def run(self) -> None:
        """Returns once this host's ranks have ended, and the job has no more need of it."""
        while self._judging and (judge := await self._judge_until_another_does(self._judging)):
            self._judging, inherited = None, dict[object, JobMember]()
            self._has_taken_over.clear()
            link: ObserverLink | None = judge
            while link:
                if await self._follow(link, inherited):
                    return
                link = await self._reach_successor()
            self._judging = JudgingLoop(self._host, self._arrival, list(inherited.values()))
            self._has_taken_over.set()

    async def _judge_until_another_does(self, judging: JudgingLoop) -> ObserverLink | None:
        judged = asyncio.create_task(judging.run())
        found = asyncio.create_task(self._look_for_a_judge(judging))
        try:
            await asyncio.wait([judged, found], return_when=asyncio.FIRST_COMPLETED)
            if found.done() and (link := found.result()):
                return link
            await judged
            return None
        finally:
            judged.cancel()
            found.cancel()
            await asyncio.wait([judged, found])

    async def _look_for_a_judge(self, judging: JudgingLoop) -> ObserverLink | None:
        """Offers to be the judge for as long as ranks are missing, unless another answers."""
        store, pause = self._arrival.store, _FIRST_PAUSE
        # A job on one host should not find a file of ours beside its store.
        await until_set(judging.has_all, _LONGEST_PAUSE if store.path else pause)
        if store == StoreAddress() or judging.roster.is_complete:
            return None
        self._listen()
        meeting = MeetingPoint(store, self._contact.port, self._contact.token)
        with contextlib.closing(meeting):
            while not judging.has_all.is_set():
                with log.ignoring("meet the other hosts' observers", OSError):
                    contact = await meeting.propose()
                    judging.arrivals.sees_all_hosts = True
                    while contact and not judging.has_all.is_set():
                        if link := await self._join(contact):
                            self._judging = None
                            judging.hosts.refer_to(contact)
                            return link
                        contact = await meeting.propose(replacing=True)
                await until_set(judging.has_all, pause := min(1.3 * pause, _LONGEST_PAUSE))
        if not judging.hosts.followers and self._acceptor:
            self._acceptor.close()
            self._acceptor = None
        return None

    def _listen(self) -> None:
        """On every interface, as torch's store does."""
        if self._acceptor is None:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(
                ("", 0), family=family, backlog=4096, dualstack_ipv6=both
            )
            self._contact = self._contact._replace(port=listener.getsockname()[1])
            self._acceptor = Acceptor(
                listener,
                _MOST_GREETING,
                lambda sock: greet(sock, self._contact.token),
                lambda sock: self._start(self._serve_follower(sock)),
            )

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _serve_follower(self, sock: socket.socket) -> None:
        with (
            log.ignoring("serve another observer", OSError),
            contextlib.closing(await ObserverLink.accept(sock)) as link,
        ):
            if not self._judging:  # It may have noticed the old judge's end before we have.
                await until_set(self._has_taken_over, _TAKEOVER_LIMIT)
            if self._judging:
                await self._judging.serve(link)

    async def _join(self, contact: Contact) -> ObserverLink | None:
        """None unless the judge there takes us. That of an earlier attempt does not."""
        wants_report = self._arrival.settings.report is not None
        introduction = ObserverHello(
            self._host.name, self._contact, wants_report, self._host.job.group
        )
        with log.ignoring("join the job's judge", OSError, ValueError, OverflowError):
            link, state = await ObserverLink.dial(contact, introduction)
            log.debug("following a judge", observer=self._host.name, state=state)
            self._host.hear_judge(state)
            return link
        return None

    async def _reach_successor(self) -> ObserverLink | None:
        successor = self._host.job.successor
        self._host.job = self._host.job._replace(successor=None)
        is_another = successor and successor.token != self._contact.token
        return await self._join(successor) if successor and is_another else None

    async def _follow(self, link: ObserverLink, inherited: dict[object, JobMember]) -> bool:
        """Returns whether this host is done. Otherwise the judge has gone."""
        self._judge = link
        for message in (*self._host.members, *self._host.remarks):
            link.send(message)
        listening = asyncio.create_task(self._hear_judge(link, inherited))
        emptied = asyncio.create_task(self._host.is_empty.wait())
        await asyncio.wait([listening, emptied], return_when=asyncio.FIRST_COMPLETED)
        is_done = not listening.done()
        if is_done:
            dismissed = asyncio.create_task(self._is_dismissed.wait())
            await asyncio.wait(
                [listening, dismissed], timeout=_PARTING_LIMIT, return_when=asyncio.FIRST_COMPLETED
            )
            dismissed.cancel()
            link.finish()
            await asyncio.wait([listening], timeout=_PARTING_LIMIT)
        self._judge = None
        listening.cancel()
        emptied.cancel()
        link.close()
        return is_done

    async def _hear_judge(self, link: ObserverLink, inherited: dict[object, JobMember]) -> None:
        async def look(request: Inspect) -> None:
            link.send(Inspected(request.id, await self._host.examine(request)))

        async for message in link.messages():
            if isinstance(message, Inspect):
                if len(self._tasks) < _MOST_GREETING:
                    self._start(look(message))
            elif isinstance(message, JobMember):
                inherited[message.key] = message
            elif isinstance(message, Dismissed):
                self._is_dismissed.set()
            elif isinstance(message, LiveAnswer):
                asked = self._queries.get(message.id)
                if asked and not asked.done():
                    asked.set_result(message.json)
            else:
                self._host.hear_judge(message)
