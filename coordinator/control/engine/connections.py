"""The coordinator's connections to a group's hosts, from placement to release."""

import asyncio
import importlib
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from ...launchers.base import Host
from ...model.errors import Diagnosis, FailureKind, unreachable
from ...protocol.commands import Send
from ...protocol.machine import TICK
from ...protocol.messages import Step
from ...system.clock import AwakeClock
from ...system.executors import in_thread
from ...wire.auth import dial
from ...wire.channel import Channel, tell
from ...wire.frames import encode
from .plan import StartPlan

if TYPE_CHECKING:
    from ...rank.hosting.hosted import HostedRank

_HOSTED = "coordinator.rank.hosting.hosted"
_OnBatch = Callable[[int, list[Any]], None]
_DIAL_SLACK = 10.0
_HANDBACK_LIMIT = 5.0


class AgentConnections:
    def __init__(
        self, plan: StartPlan, clock: AwakeClock, on_batch: _OnBatch, on_lost: Callable[[int], None]
    ) -> None:
        self._plan, self._lease, self._clock = plan, plan.lease, clock
        self._on_batch, self._on_lost = on_batch, on_lost
        self._channels: dict[int, Channel] = {}
        self._keepalives: list[Channel] = []
        #: Under a supervisor, which closes them: an agent holds what the group's ranks keep for as
        #: long as its socket here is open.
        self.keeping: list[socket.socket] = []
        #: The rank that lives in the caller.
        self.hosted: HostedRank | None = None

    async def connect(self) -> None:
        async with anyio.create_task_group() as tasks:
            for index, host in enumerate(self._lease.hosts):
                tasks.start_soon(self._connect, index, host)

    def closed(self) -> list[int]:
        return [index for index, channel in self._channels.items() if channel.closed]

    async def host_rank(self, rank: int) -> None:
        host = next(host for host in self._lease.hosts if rank in host.ranks)
        module = await in_thread("import", partial(importlib.import_module, _HOSTED))
        with anyio.CancelScope(shield=True):  # It is bounded, and must not happen unnoticed.
            attach = partial(module.CallerThread.attach, host.endpoint, host.secret, rank)
            self.hosted = await in_thread("attach", attach)

    def send(self, send: Send) -> None:
        message = send.message
        if type(message) is Step and message.each is not None:
            for host in send.hosts:
                ranks = self._lease.hosts[host].ranks
                each = {rank: message.each[rank] for rank in ranks if rank in message.each}
                self._channels[host].send(tuple(message._replace(each=each)))
        else:
            frame = encode(tuple(message) if type(message) is Step else message)
            for host in send.hosts:
                self._channels[host].send_frame(frame)

    def poll(self) -> list[int]:
        """The hosts that have sent any bytes since the last poll.

        Heartbeats queue behind a large result, which may take longer than their limit to arrive.
        """
        speaking = []
        for index, channel in list(self._channels.items()):
            channel.poll()
            if channel.spoke:
                speaking.append(index)
            channel.spoke = False
        return speaking

    async def release(self, *, failed: bool, broken: Sequence[int] | None) -> Sequence[int]:
        """With `broken` None, no host is trusted. Returns the pids that could not be reaped."""
        for channel in (*self._channels.values(), *self._keepalives):
            channel.close()
        hosts = self._lease.hosts
        suspect = hosts if broken is None else [hosts[index] for index in broken]
        survivors = await self._lease.release(failed=failed, broken=suspect)
        if self.hosted:
            await in_thread("release", partial(self.hosted.wait_released, _HANDBACK_LIMIT))
        return survivors

    async def _connect(self, index: int, host: Host) -> None:
        group, heartbeat = self._plan.settings.group, self._plan.spec.timeouts.heartbeat
        on_batch, on_lost = partial(self._on_batch, index), partial(self._on_lost, index)
        self._channels[index] = Channel(await self._dial(host), on_batch, on_lost)
        self._channels[index].send(("group", group))
        if not isinstance(host.endpoint, bytes):
            keepalive = Channel(await self._dial(host), lambda _: None, lambda: None)
            self._keepalives.append(keepalive)
            keepalive.send(("keepalive", group, heartbeat))
        if self._lease.scope:
            self.keeping.append(sock := await self._dial(host))
            tell(sock, ("keep", group, index, heartbeat))

    async def _dial(self, host: Host) -> socket.socket:
        """Limited on the coordinator's clock, which a stalled caller does not run down."""
        limit = self._plan.spec.timeouts.heartbeat + _DIAL_SLACK
        deadline = self._clock() + limit
        attempt = asyncio.create_task(dial(host.endpoint, host.secret))
        try:
            while not attempt.done():
                if self._clock() > deadline:
                    raise TimeoutError(f"no answer in {limit:g} s")
                await asyncio.wait([attempt], timeout=TICK)
            return attempt.result()
        except OSError as error:
            raise _undialled(host, error) from error
        except asyncio.CancelledError:
            attempt.add_done_callback(_discard)
            raise
        finally:
            attempt.cancel()


def _undialled(host: Host, error: OSError) -> Diagnosis:
    where = host.name
    if not isinstance(host.endpoint, bytes):
        where += " at {} port {}".format(*host.endpoint)
    elif isinstance(error, ConnectionError):  # Its socket was listening before it started.
        return Diagnosis(
            f"the agent on {where} exited as it started; see this process's stderr. It runs "
            f"under sys.executable, {sys.executable!r}, which must be this environment's python",
            FailureKind.EXIT,
        )
    message = f"the caller can't reach the agent on {where}: {error}"
    return unreachable(message, host.ranks)


def _discard(attempt: asyncio.Task[socket.socket]) -> None:
    if not attempt.cancelled() and not attempt.exception():
        attempt.result().close()
