"""A node that has joined: it keeps agents for the coordinator, and shows what their ranks print."""

import asyncio
import contextlib
import math
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from ...diagnosis.endings import Ending, describe_endings
from ...model.errors import FailureKind, GroupError, SpecError
from ...model.text import printable
from ...protocol.messages import FlushOutput, Launch, Output, Resume, Swept
from ...system.addresses import choose_address
from ...system.executors import call_soon, in_thread
from ...system.processes import FORWARDED_SIGNALS
from ...wire.auth import dial
from ...wire.channel import Channel
from ..agents import AgentProcess, inherited
from . import messages as m
from . import slurm
from .rendezvous import Rendezvous
from .token import JoinToken

#: For the coordinator to show that it has heard of a signal. Its own waits then have limits.
_SIGNAL_LIMIT = 5.0
_OUTPUT_LIMIT = 10.0
_AGENT_LIMIT = 120.0
#: For the other nodes to end, as in torchrun.
_EXIT_LIMIT = 300.0


class _Printer(Protocol):
    def show(self, output: Output) -> None: ...

    def after_printing(self, function: Callable[[], object]) -> None: ...


class NodeDisplay(Protocol):
    def begin(self, attempt: int, ranks: Sequence[int]) -> _Printer:
        """A group starts."""

    def news(self, message: str, details: tuple[str, ...] = ()) -> None: ...

    def failure(self, data: dict[str, Any], is_printed: bool = True) -> None: ...

    async def write_output(self) -> bool:
        """Waits until the ranks' output is written or given up. Returns whether it is whole."""


class NodeSettings(NamedTuple):
    """What a node brings to a job. `ranks` and `task` are those of its `Join`."""

    rendezvous: Rendezvous
    token: JoinToken
    ranks: int | None
    task: Any = None
    preload: tuple[str, ...] = ()
    expected: Launch | None = None


@dataclass
class _NodeAgent:
    process: AgentProcess
    salt: bytes
    #: Brings its ranks' output.
    console: Channel | None = None
    printer: _Printer | None = None
    #: Of its last group's ranks.
    endings: tuple[Ending, ...] = ()
    #: Is called when a script has ended well on all of its ranks.
    on_ended: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.answered = asyncio.Event()

    def hear(self, message: object) -> None:
        if isinstance(message, Output) and self.printer:
            self.printer.show(message)
        elif isinstance(message, FlushOutput) and self.printer and self.console:
            loop, resume = asyncio.get_running_loop(), Resume((message.rank,))
            self.printer.after_printing(partial(call_soon, loop, self.console.send, resume))
        elif message == "ended":
            self.on_ended()
        elif message in ("attached", "unused") or isinstance(message, Swept):
            self.endings = message.endings if isinstance(message, Swept) else ()
            self.answered.set()

    async def abandon(self, grace: float) -> None:
        """The coordinator is lost. Waits while the ranks have their grace."""
        if self.console:
            self.console.send("abandon")
            with contextlib.suppress(TimeoutError):  # `stop` ends them.
                await asyncio.wait_for(self.answered.wait(), grace + _OUTPUT_LIMIT)

    async def stop(self) -> tuple[int, ...]:
        survivors = await in_thread("stop", self.process.stop)
        if self.console:
            self.console.poll()
            self.console.close()
        return survivors


class NodeClient:
    def __init__(self, sock: socket.socket, settings: NodeSettings, display: NodeDisplay) -> None:
        self._sock, self._settings, self._display = sock, settings, display
        self._meeting = meeting = settings.rendezvous
        self._own_address = choose_address(meeting.own_address, sock.getsockname()[0])
        self._coordinator = "node 0"
        #: What takes time, in order. Anything else is answered at once.
        self._work = asyncio.Queue[m.Open | m.Release | m.WriteOutput | m.JobEnded | Exception]()
        self._idle: list[_NodeAgent] = []
        self._leased: dict[int, _NodeAgent] = {}
        self._unheard: asyncio.TimerHandle | None = None
        self._leaving: asyncio.TimerHandle | None = None
        self._exit_limit = math.inf
        self._joined, self._silence, self._grace = False, m.FIRST_SILENCE, 0.0
        m.limit_silence(sock, self._silence)
        self._link = Channel(sock, self._greeted, self._lost)
        self._link.send(m.greeting(meeting.job_id))

    async def run(self) -> int:
        """The job's exit status. Raises `SpecError` if turned away."""
        writing: list[asyncio.Task[None]] = []
        try:
            while not isinstance(order := await self._work.get(), m.JobEnded):
                if isinstance(order, Exception):
                    raise order
                if isinstance(order, m.WriteOutput):
                    writing.append(asyncio.create_task(self._write_output()))
                else:
                    await (self._open(order) if isinstance(order, m.Open) else self._release(order))
            return order.status
        except GroupError as error:
            self._display.failure(error.to_dict())
            await asyncio.gather(*(agent.abandon(self._grace) for agent in self._leased.values()))
            endings = [ending for agent in self._leased.values() for ending in agent.endings]
            if any(ending.may_have_lost_work for ending in endings):
                self._display.news(describe_endings(endings, signal.SIGTERM, self._grace))
            return 1
        finally:
            self._link.close()
            for task in writing:  # The command writes what is left as it exits.
                task.cancel()
            await asyncio.gather(*writing, return_exceptions=True)
            await asyncio.gather(*(each.stop() for each in (*self._idle, *self._leased.values())))

    def signalled(self, number: int) -> None:
        """The coordinator acts on it, for the whole job."""
        stops = number not in FORWARDED_SIGNALS
        if not self._joined:
            if stops:
                self._work.put_nowait(m.JobEnded(128 + number))
            return
        self._link.send(m.Signalled(number))
        if stops and not self._unheard:
            self._link.send(m.Ping())
            self._unheard = asyncio.get_running_loop().call_later(_SIGNAL_LIMIT, self._lost)

    def _greeted(self, greeting: tuple[str, ...]) -> None:
        if problem := m.disagreement(m.greeting(self._meeting.job_id), (greeting[0], greeting[1])):
            self._receive(m.Refused(problem))
            return
        self._coordinator = f"node 0 ({printable(greeting[2])})"
        self._joined, self._link.on_message = True, self._receive
        settings, count = self._settings, self._meeting.nodes
        host, number = socket.gethostname(), self._meeting.node_rank
        sizes = count and (count.least, count.most)
        name, log = slurm.own_name(), m.own_log()
        self._link.send(m.Join(host, name, number, settings.ranks, sizes, settings.task, log))
        if settings.expected:
            with contextlib.suppress(OSError):  # `Open` meets it again, and can report it.
                self._idle.append(self._start_agent(settings.expected))

    def _receive(self, message: object) -> None:
        match message:
            case m.Ping():
                self._link.send(m.Pong())
            case m.Pong() if self._unheard:
                self._unheard.cancel()
            case m.News():
                self._display.news(*message)
            case m.Failure():
                self._stay()
                self._display.failure(*message)
            case m.Refused():
                where = f"the coordinating node at {self._meeting.address}"
                self._hang_up(SpecError(f"{where} turned this node away: {message.reason}"))
            case m.JobEnded():
                self._hang_up(message)
            case m.Open() | m.Release() | m.WriteOutput():
                self._stay()
                self._work.put_nowait(message)

    def _ranks_ended(self) -> None:
        if math.isfinite(limit := self._exit_limit):
            self._leaving = asyncio.get_running_loop().call_later(limit, self._leave, limit)

    def _stay(self) -> None:
        """The attempt is over, so what is left to wait for has limits of its own."""
        self._exit_limit = math.inf
        if self._leaving:
            self._leaving.cancel()

    def _leave(self, limit: float) -> None:
        self._display.news(
            f"this node leaves, {limit:g} s after its ranks ended well (--exit-barrier-timeout). "
            "Others still run, and node 0's exit status will be the job's"
        )
        self._hang_up(m.JobEnded(0))

    def _hang_up(self, outcome: m.JobEnded | Exception) -> None:
        self._link.close()
        self._work.put_nowait(outcome)

    def _lost(self) -> None:
        why = "it does not answer" if not self._link.closed else "its command died, or hung up"
        why = f"its host was silent for {self._silence:g} s" if self._link.timed_out else why
        where = f"{self._coordinator} at {self._meeting.address}"
        hint = "Its own output may say why. If it runs, check the network in between."
        summary = f"the coordinating node, {where}, became unreachable: {why}"
        host, phase = self._meeting.address.host, "call" if self._leased else "launch"
        self._hang_up(GroupError(summary, FailureKind.UNREACHABLE, phase, host=host, hints=[hint]))

    def _start_agent(self, expected: Launch | None = None) -> _NodeAgent:
        salt, settings = os.urandom(16), self._settings
        secret, stdin = settings.token.derive(salt), settings.task is not None
        process = AgentProcess(self._own_address, expected, secret=secret, stdin=stdin)
        return _NodeAgent(process, salt, on_ended=self._ranks_ended)

    async def _write_output(self) -> None:
        self._link.send(m.OutputWritten(await self._display.write_output()))

    async def _open(self, request: m.Open) -> None:
        self._silence, self._grace = request.silence, request.grace
        # Leaving a Slurm step early frees nothing, and makes some sites end its other tasks.
        usual = math.inf if request.may_restart or slurm.current_step() else _EXIT_LIMIT
        self._exit_limit = usual if self._meeting.exit_limit is None else self._meeting.exit_limit
        m.limit_silence(self._sock, request.silence)
        while self._idle and not self._idle[-1].process.alive:
            await self._idle.pop().stop()
        try:
            agent = self._idle.pop() if self._idle else self._start_agent()
            self._leased[request.lease] = agent
            agent.printer = self._display.begin(request.attempt, request.ranks)
            async with asyncio.timeout(_AGENT_LIMIT):
                await self._attach(agent)
        except OSError as error:
            self._link.send(m.OpenFailed(request.lease, str(error) or "it did not answer"))
        else:
            self._link.send(m.Opened(request.lease, agent.process.endpoint, agent.salt))

    async def _attach(self, agent: _NodeAgent) -> None:
        if agent.console is None:
            sock = await dial(agent.process.endpoint, agent.process.secret)
            agent.console = Channel(sock, agent.hear, agent.answered.set)
            fields: dict[str, Any] = dict(zip(("environ", "cwd", "path"), inherited(), strict=True))
            fields |= {"preload": self._settings.preload} if self._settings.preload else {}
            agent.console.send(("console", fields))
            await agent.answered.wait()
        if not agent.console.closed:
            agent.answered.clear()

    async def _release(self, release: m.Release) -> None:
        survivors: tuple[int, ...] = ()
        if agent := self._leased.get(release.lease):
            if not release.broken:
                with contextlib.suppress(TimeoutError):  # Then it is broken after all.
                    await asyncio.wait_for(agent.answered.wait(), _OUTPUT_LIMIT)
            if release.broken or not agent.answered.is_set():
                survivors = await agent.stop()
            else:
                self._idle.append(agent)
            del self._leased[release.lease]
        self._link.send(m.Released(release.lease, survivors))
