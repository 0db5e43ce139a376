"""What both Ray launchers do for a group: connect, open an agent on each node, give it back."""

import abc
import asyncio
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
import ray
from ray.exceptions import ActorUnschedulableError, RayError

from ...model.errors import Diagnosis, FailureKind, unplaceable, unreachable
from ...model.spec import GroupSpec
from ...model.text import name_ranks, printable, shorten
from ...model.version import VERSION
from ...protocol.messages import Location
from ...system.executors import SerialExecutor, call_soon
from ..agents import current_directory
from ..base import Host, Lease
from . import connection
from .actor_pool import ActorPool, PooledActor
from .address import split_address, why_no_head
from .draining import watch_draining
from .head import watch_head
from .placement import Node
from .remote import AgentInfo, process_id
from .workdir import was_asked_for

K = TypeVar("K")
_DescribeWait = Callable[[Collection[K]], Diagnosis]
_TICK = 0.05
#: How often a wait looks again at what it is waiting for.
_REVIEW = 1.0
#: A wait is announced after this long. Ray takes seconds to start a worker on a busy node.
_USUAL_WAIT = 5.0
#: How long a release waits for Ray before asking whether the head is still there.
_PATIENCE = 0.5
_RELEASE_LIMIT = 20.0


class _Cancelled(Exception):
    """The group was given up during a wait for Ray."""


class RayLease(Lease):
    """Ray's calls block while its head is away, so all that is no coroutine runs on `_executor`."""

    _connection: connection.Connection
    _executor: SerialExecutor

    def __init__(self, spec: GroupSpec, pool: ActorPool, address: str | None) -> None:
        connection.check_usable(address)
        self._spec = spec
        self._pool = pool
        self._address = address
        self._import_path, self._folder = _own_import_path(), current_directory()
        self._cancelled = threading.Event()
        self._overdue: Diagnosis | None = None
        self._silence = unreachable(
            "the embedded Ray cluster has not answered"
            if address == "local"
            else f"Ray ({address or 'its head'}) has not answered. It must be up, and the caller "
            "must run on one of its nodes"
        )
        self._announce: Callable[[str], None] | None = None
        self._nodes: dict[str, Node] = {}
        self._node_actors: dict[str, PooledActor] = {}
        #: The node of each host whose agent may serve another group.
        self._reusable: dict[str, str] = {}
        #: The nodes that Ray has begun to drain while the group ran.
        self._draining: set[str] = set()
        self._in_copy: list[str] = []
        self._undo = contextlib.ExitStack()
        self._connected = False

    @abc.abstractmethod
    def _place(self) -> Mapping[int, str]:
        """The node of each rank, once `_check_nodes` has passed them."""

    @abc.abstractmethod
    def _environ(self, ranks: Sequence[int], environ: dict[str, str]) -> dict[str, str]:
        """The environment for these ranks of one node, from that of our actor there."""

    @abc.abstractmethod
    def _unplace(self, failed: bool) -> None:
        """Undo as much of `_place` as was done."""

    async def acquire(self, waiting: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()

        def deliver(text: str) -> None:
            if not self._cancelled.is_set():
                waiting(text)

        def say_if_connecting() -> None:
            if not self._connected:
                embedding = self._address == "local"
                deliver("starting an embedded Ray cluster" if embedding else "connecting to Ray")

        self._executor = SerialExecutor("ray")
        acquiring = self._executor.submit(self._acquire)  # Out of threads, nothing is to release.
        self._announce = partial(call_soon, loop, deliver)
        loop.call_later(_USUAL_WAIT, say_if_connecting)
        self.hosts = await asyncio.wrap_future(acquiring)
        self.local = all(isinstance(host.endpoint, bytes) for host in self.hosts)
        if self._in_copy and self.location is Location.PROCESS:  # Actors stay where they are.
            self.notify(
                f"ranks on {shorten(', '.join(self._in_copy))} work in the runtime environment's "
                "working_dir, which `uv run` makes Ray set, and not in the caller's folder. It is "
                "a copy that lacks what git ignores, and Ray deletes it with whatever is written "
                "there: use absolute paths for data and results"
            )

    def overdue(self) -> Exception | None:
        return self._overdue

    async def watch(self) -> None:
        by_name = {host.name: host for host in self.hosts}
        hosts = {node: by_name[self._nodes[node].name] for node in self._node_actors}

        def draining(node: str, news: str) -> None:
            self._draining.add(node)
            self.notify(news)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_head, self._connection.head, self._spec.timeouts.heartbeat)
            if not self._connection.embedded:
                await watch_draining(self._connection, self._executor, hosts, draining)

    async def release(self, *, failed: bool, broken: Sequence[Host]) -> Sequence[int]:
        self._cancelled.set()
        if self._announce is None:
            return ()
        names = {host.name for host in broken}
        released = self._executor.submit(lambda: self._release(failed, names))
        self._executor.close()
        # Work that is stuck inside Ray must not hold up the error. It cleans up when it can.
        with anyio.move_on_after(_RELEASE_LIMIT):
            while True:
                with anyio.move_on_after(_PATIENCE):
                    return await asyncio.wrap_future(released)
                if await self._is_stuck():
                    break
        return ()

    async def _is_stuck(self) -> bool:
        if self._address == "local":  # Stopping it is bounded, and needs no answer from it.
            return False
        if not self._connected:
            return True
        return bool(await anyio.to_thread.run_sync(why_no_head, self._connection.head, _PATIENCE))

    def _acquire(self) -> list[Host]:
        self._overdue = self._silence
        self._connection = connection.connect(self._address, self._check_cancelled)
        self._undo.callback(self._connection.release)
        self._pool.use(self._connection)
        self._connected = True
        self._nodes = connection.live_nodes()
        ranks: dict[str, list[int]] = {}
        for rank, node in sorted(self._place().items()):
            ranks.setdefault(node, []).append(rank)
        agent_infos = self._open(ranks)
        self._overdue = None
        return [self._host(node, ranks[node], agent_infos[node]) for node in ranks]

    def _check_nodes(self, nodes: Mapping[int, str]) -> None:
        """Raises unless the node of each of these ranks can take new work."""
        live = connection.live_nodes()
        # An autoscaler may have added some. The others keep the names that they had.
        self._nodes = live | self._nodes
        for node in dict.fromkeys(nodes.values()):
            if node in live and not live[node].draining:
                continue
            name = self._nodes[node].name if node in self._nodes else node
            ranks = sorted(rank for rank in nodes if nodes[rank] == node)
            if node not in live:
                raise unreachable(f"Ray has lost node {name}", ranks)
            raise unplaceable(
                f"Ray is draining {name}, the node for {name_ranks(ranks)}, and starts nothing new "
                "there. It is being preempted or scaled down",
                ranks,
            )

    def _open(self, ranks: Mapping[str, Sequence[int]]) -> dict[str, AgentInfo]:
        def overdue(nodes: Collection[str]) -> Diagnosis:
            names = shorten(", ".join(self._nodes[node].name for node in nodes))
            return unreachable(
                f"Ray has not started our actor on {names}. A node may be frozen or cut off, or "
                "still installing the runtime_env",
                [rank for node in nodes for rank in ranks[node]],
            )

        for node in ranks:
            self._node_actors[node] = self._pool.take(node)
        for node, version in self._results(self._ask_versions(ranks), overdue):
            lost: set[str] = set()
            while isinstance(version, RayError) and self._deserves_retry(node, lost):
                self._node_actors[node] = self._pool.make(node)
                _, version = next(self._results(self._ask_versions([node]), overdue))
            self._check_answer(node, ranks[node], version)
        head, caller = split_address(self._connection.head)[0], process_id()
        known = [head, *(self._nodes[node].address for node in list(ranks)[:4])]
        asked = was_asked_for(self._pool.runtime_env, we_connected=self._connection.is_ours)
        opening = {
            node: pooled.actor.open.remote(
                caller, self._nodes[node].address, known, self._folder, asked
            )
            for node, pooled in self._node_actors.items()
        }
        agent_infos = {}
        for node, agent_info in self._results(opening, overdue):
            self._check_answer(node, ranks[node], agent_info)
            agent_infos[node], self._reusable[self._nodes[node].name] = agent_info, node
            self._node_actors[node] = self._node_actors[node]._replace(keeper=agent_info.keeper)
        return agent_infos

    def _deserves_retry(self, node: str, lost: set[str]) -> bool:
        """Whether our actor may have died for a reason that is not its node's.

        A warm one may have died while idle. For a new one, Ray may send the request through any
        node, and fails it if that node turns out to be dead. `lost` collects those already blamed.
        """
        if self._node_actors[node].warm:
            return True
        newly = self._nodes.keys() - connection.live_nodes().keys() - lost
        lost |= newly
        return bool(newly) and node not in lost

    def _ask_versions(self, nodes: Collection[str]) -> dict[str, Any]:
        """Asked first, because a string is the one answer that any version can read."""
        return {node: self._node_actors[node].actor.version.remote() for node in nodes}

    def _check_answer(self, node: str, ranks: Sequence[int], answer: object) -> None:
        name = self._nodes[node].name
        if isinstance(answer, RayError):
            self._check_nodes(dict.fromkeys(ranks, node))
            advice = ". Every node needs rank-coordinator, installed or from the runtime_env"
            raise unplaceable(
                f"our actor for {name_ranks(ranks)} did not start on {name}: {last_line(answer)}"
                + ("" if isinstance(answer, ActorUnschedulableError) else advice),
                ranks,
            ) from answer
        if isinstance(answer, str) and answer != VERSION:
            raise Diagnosis(
                f"rank-coordinator's version is {printable(answer)} on {name}, "
                f"but {VERSION} in the caller",
                FailureKind.MISMATCH,
                ranks,
            )

    def _host(self, node: str, ranks: Sequence[int], agent_info: AgentInfo) -> Host:
        workdir = agent_info.workdir
        if workdir.in_unasked_copy:
            self._in_copy.append(self._nodes[node].name)
        environ = dict(workdir.environ)
        if self._connection.embedded:
            self._connection.embedded.restore(environ)
        name = self._nodes[node].name
        path = tuple(dict.fromkeys([*workdir.path, *self._import_path]))
        environ, (endpoint, secret, address, *_) = self._environ(ranks, environ), agent_info
        return Host(name, endpoint, secret, tuple(ranks), environ, workdir.cwd, path, address)

    def _release(self, failed: bool, broken: Collection[str]) -> list[int]:
        with self._undo:
            if not (self._connected and self._connection.is_current):
                return []
            try:
                self._unplace(failed)
            finally:
                sound = {node for name, node in self._reusable.items() if name not in broken}
                doubtful = [each for each in self._node_actors.values() if each.node not in sound]
                spare = [self._node_actors[node] for node in sound]
                # A draining node waits for its last actor before it goes.
                unkept = [p for p in spare if p.node in self._draining or not self._pool.keep(p)]
                survivors = self._pool.dismiss(unkept, doubtful)
            return survivors

    def _check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled

    def _results(
        self, refs: Mapping[K, Any], overdue: _DescribeWait[K], usual: float = _USUAL_WAIT
    ) -> Iterator[tuple[K, Any]]:
        """Each result or `RayError` as it comes. `overdue` describes a wait for the rest."""
        keys = {ref: key for key, ref in refs.items()}
        began, reviewed, told = time.monotonic(), -math.inf, ""
        while keys:
            self._check_cancelled()
            if not self._connection.is_current:
                raise unreachable("ray.shutdown() was called")
            for ref in ray.wait(list(keys), timeout=_TICK)[0]:
                key, reviewed = keys.pop(ref), -math.inf
                self._overdue = self._overdue if keys else self._silence
                yield key, connection.result_of(ref)
                break
            else:
                if (now := time.monotonic()) - reviewed >= _REVIEW:
                    self._overdue, reviewed = overdue(list(keys.values())), now
                    if self._announce and now - began >= usual and str(self._overdue) != told:
                        self._announce(told := str(self._overdue))


def last_line(error: RayError) -> str:
    """Ray's errors end with their cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return shorten(printable(lines[-1].rstrip("."))) if lines else type(error).__name__


def _own_import_path() -> list[str]:
    """The caller's own folders, which help on a shared disk. Each node has its own Python."""
    pythons = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    return [
        entry
        for entry in sys.path
        if isinstance(entry, str) and entry.startswith("/") and not entry.startswith(pythons)
    ]
