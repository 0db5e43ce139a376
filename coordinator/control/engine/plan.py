"""Checks and serializes everything that a start needs, before any process exists."""

import contextlib
import errno
import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from ...launchers.base import Host, Launcher, Lease, SupervisorScope
from ...launchers.local import Local
from ...model.errors import CoordinatorError, SpecError
from ...model.spec import GroupSpec, Phase, Timeouts, check_count, dtype_name, env_for, order_phases
from ...model.status import Event
from ...protocol.messages import GroupSettings, Launch, Location, Payload, RankSlot
from ...system.syscalls import pidfd_open
from ...wire.serialization import serialize


@dataclass(frozen=True)
class StartPlan:
    spec: GroupSpec
    settings: GroupSettings
    #: Every phase after `launch`, with the user's function if it has one.
    phases: tuple[tuple[str, Payload], ...]
    envs: tuple[dict[str, str], ...]
    launcher: Launcher
    lease: Lease
    on_event: Callable[[Event], object] | None
    owner: int | None

    def launch(self, index: int, host: Host) -> Launch:
        lease, spec = self.lease, self.spec
        return Launch(
            tuple(map(self._slot, host.ranks)),
            spec.world_size,
            index,
            host.address if len(lease.hosts) > 1 else None,
            spec.interface,
            host.environ,
            host.cwd,
            host.path,
            tuple(self.launcher.preload),
            self.launcher.start_method,
            spec.timeouts.heartbeat,
            lease.kill_actors,
            host.node,
            lease.master_port,
            spec.timeouts.grace,
            master_hosts=lease.master_hosts,
        )

    def _slot(self, rank: int) -> RankSlot:
        if rank == self.spec.driver_rank:
            return RankSlot(rank, self.envs[rank], Location.CALLER, self.lease.driver_gpu)
        return RankSlot(rank, self.envs[rank], self.lease.location)


def _serialized(field: str, function: object) -> Payload:
    if function is None:
        return None
    if not callable(function):
        raise SpecError(f"{field} must be a class or function that takes ctx, not {function!r}")
    try:
        return serialize(function)
    except Exception as error:
        raise SpecError(f"{field} can't be pickled: {error}") from error


def _for_ranks(spec: GroupSpec) -> GroupSpec:
    plain = {each.name: getattr(spec, each.name) for each in fields(GroupSpec)}
    timeouts = Timeouts(collective=spec.timeouts.collective, heartbeat=spec.timeouts.heartbeat)
    plain.update(env=None, dtype=spec.dtype and dtype_name(spec.dtype), timeouts=timeouts)
    return GroupSpec(**plain)


def _check_kernel() -> None:
    try:
        os.close(pidfd_open(os.getpid()))
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):  # The start itself explains the others.
            raise CoordinatorError(
                "rank-coordinator needs pidfd_open: Linux 5.3 or newer, and no sandbox that "
                f"forbids it. On this {os.uname().release} it fails with: {error.strerror}"
            ) from None


def _check_proc() -> None:
    """Under another namespace's /proc, we would take strangers' children for ours, to kill."""
    with contextlib.suppress(OSError):  # There is no /proc at all.
        if os.readlink("/proc/self") == str(os.getpid()):
            return
    raise CoordinatorError(
        "rank-coordinator needs the /proc of its own pid namespace, and that is not mounted. "
        "With unshare, add --mount-proc"
    )


def _check_owner(owner: int) -> None:
    check_count("owner, a pid,", owner, 1, 2**31 - 1)
    try:
        os.close(pidfd_open(owner))
    except OSError as error:
        if error.errno in (errno.ESRCH, errno.EINVAL, errno.ENOENT):  # The last two, for a thread.
            raise SpecError(f"owner is {owner}, but this host has no such process") from None


def prepare(
    spec: GroupSpec,
    worker: Callable[..., Any] | None = None,
    phases: Iterable[Phase] = (),
    launcher: Launcher | None = None,
    on_event: Callable[[Event], object] | None = None,
    owner: int | None = None,
    hook: Callable[..., None] | None = None,
    scope: SupervisorScope | None = None,
) -> StartPlan:
    _check_kernel()
    _check_proc()
    if not isinstance(spec, GroupSpec):
        raise SpecError(f"spec must be a GroupSpec, not {spec!r}")
    launcher = Local() if launcher is None else launcher
    if not isinstance(launcher, Launcher):
        raise SpecError(
            f"launcher must be Local(), Hosts(), Ray() or RayActors(), not {launcher!r}"
        )
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise SpecError(f"on_event must be a plain function, not {on_event!r}")
    if owner is not None:
        _check_owner(owner)
    if not isinstance(phases, Iterable):
        raise SpecError(f"phases must be a list of Phase objects, not {phases!r}")
    phases = tuple(phases)
    names = order_phases(phases, spec.timeouts)
    functions = {phase.name: _serialized(f"phase {phase.name!r}", phase.run) for phase in phases}
    functions["worker"] = _serialized("worker", worker)
    hook = _serialized("hook", hook)
    shared = _for_ranks(spec), hook, scope.secret if scope else None
    settings = GroupSettings(os.urandom(4).hex(), os.urandom(32), *shared)
    steps = tuple((name, functions.get(name)) for name in names[1:])
    envs = tuple(env_for(spec, rank) for rank in range(spec.world_size))
    lease = launcher._lease(spec)
    lease.scope = scope
    return StartPlan(spec, settings, steps, envs, launcher, lease, on_event, owner)
