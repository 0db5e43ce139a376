"""What the coordinator needs from a launcher."""

import abc
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, Self

import anyio

from ..model.errors import GroupError, SpecError
from ..model.spec import GroupSpec, check_choice
from ..protocol.commands import Emit
from ..protocol.messages import Location
from ..wire.auth import Endpoint


@dataclass
class Host:
    """An agent that is listening, and the ranks that it is to run."""

    name: str
    endpoint: Endpoint
    secret: bytes
    ranks: tuple[int, ...]
    #: The base environment, working directory and import path of its ranks.
    environ: dict[str, str]
    cwd: str | None
    path: tuple[str, ...]
    #: The address that other hosts reach it at. Ignored in a group of one host.
    address: str | None = None
    #: Its number, if a scheduler started it as one of several nodes.
    node: int | None = None


class SharedReservation(Protocol):
    def release(self) -> None: ...


class SupervisorScope:
    """What the groups of one supervisor have in common."""

    def __init__(self) -> None:
        self.secret = os.urandom(16)
        #: Hosts that a launcher has reserved for them all, so that they meet what was kept there.
        self.reservation: SharedReservation | None = None
        self.lock = threading.Lock()
        self.closed = False

    def close(self) -> None:
        """It may block."""
        with self.lock:
            reservation, self.reservation, self.closed = self.reservation, None, True
        if reservation:
            reservation.release()


class Lease(abc.ABC):
    """The hosts of one group, from placement to release. Used on the coordinator's loop."""

    #: Set by `acquire`. The first host runs the store.
    hosts: Sequence[Host] = ()
    #: Where the ranks other than the driver rank live, and whether an abort kills their actors.
    location = Location.PROCESS
    kill_actors = False
    #: The ranks share the caller's /proc, so large arguments can be shared with them.
    local = False
    #: Which of the GPUs that the caller sees is the driver rank's. By default, its local rank.
    driver_gpu: int | None = None
    #: The port at which the user expects the store, and the names and addresses of its host.
    master_port: int | None = None
    master_hosts: tuple[str, ...] = ()
    #: Under a supervisor: its scope, and what this group is to it. Nothing else records the latter.
    scope: SupervisorScope | None = None
    role: Literal["current", "standby", "retired"] = "current"
    #: Tells the user of something that is no failure. The coordinator sets it before `acquire`.
    notify: Callable[[str], None]

    @property
    def standby(self) -> bool:
        """Whether this group is other than its supervisor's current one."""
        return self.role != "current"

    def head_start(self) -> None:  # noqa: B027
        """Start what can boot while the coordinator is still importing. Never raises."""

    @abc.abstractmethod
    async def acquire(self, waiting: Callable[[str], None]) -> None:
        """Place the group and start its agents, or raise `Diagnosis`.

        Call `waiting` with what is being waited for, whenever that changes. The coordinator cancels
        this at the launch phase's deadline, and then asks `overdue`.
        """

    def overdue(self) -> Exception | None:
        """A `Diagnosis` of why `acquire` or `attach` had not finished, if the lease knows."""
        return None

    async def attach(self) -> None:  # noqa: B027
        """Start the ranks that live in actors. Runs once every agent has its `Launch`."""

    async def watch(self) -> None:  # noqa: B027
        """Runs from `acquire`'s end to the group's. Raises `Diagnosis` if the hosts are lost."""

    def observe(self, news: Emit | GroupError) -> None:  # noqa: B027
        """Gets each event, and the error, before the caller does. It must not block."""

    @abc.abstractmethod
    async def release(self, *, failed: bool, broken: Sequence[Host]) -> Sequence[int]:
        """Give everything back, in bounded time, and return the pids that could not be reaped.

        Runs exactly once, shielded, even if `acquire` failed or was cancelled. `broken` agents did
        not confirm their sweep, so they must be ended rather than kept warm.
        """


@dataclass(eq=False, kw_only=True)
class Launcher(abc.ABC):
    """Where ranks run. Held open with `with`, it keeps agents and templates for the next group.

    `preload` lists modules to import before forking. `start_method` "fork" fails where forking is
    unsafe, and "spawn" never forks. Bad arguments raise `SpecError`.
    """

    preload: Sequence[str] = ()
    start_method: Literal["auto", "fork", "spawn"] = "auto"
    _holders: int = field(default=0, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("start_method", self.start_method, ("auto", "fork", "spawn"))
        names = self.preload
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
            raise SpecError(f"preload must be a list of module names, not {names!r}")
        self.preload = tuple(names)

    @abc.abstractmethod
    def _lease(self, spec: GroupSpec) -> Lease:
        """A lease that has started nothing yet. Runs in the caller; raises `SpecError`."""

    @abc.abstractmethod
    def _close_idle(self) -> None:
        """End whatever is kept warm. Blocks for a bounded time."""

    def __enter__(self) -> Self:
        with self._lock:
            self._holders += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._holders -= 1
            last = not self._holders
        if last:
            self._close_idle()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.__exit__, *exc_info)
