"""Runs every rank on this host."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..model.errors import SpecError
from ..model.spec import GroupSpec
from ..system.processes import is_dumpable
from .agents import AgentPool, AnyAgent, local_host
from .base import Host, Launcher, Lease


@dataclass(eq=False, kw_only=True)
class Local(Launcher):
    """Ranks on this host, forked from a template that has imported torch and `preload`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._agents = AgentPool(self, lambda: bool(self._holders))

    def warm_up(self, spec: GroupSpec) -> None:
        """Begin the imports for a group like `spec` and return, so that they overlap the caller's.

        The launcher must be held open. It does nothing if it is warm already, or never forks.
        """
        if not isinstance(spec, GroupSpec):
            raise SpecError(f"spec must be a GroupSpec, not {spec!r}")
        if not self._holders:
            raise SpecError("warm_up() needs a launcher that is held open by `with`")
        self._agents.warm_up(spec)

    def _lease(self, spec: GroupSpec) -> Lease:
        return _LocalLease(self, spec)

    def _close_idle(self) -> None:
        self._agents.close()


def agents_of(launcher: Local) -> AgentPool:
    """The pool from which this launcher's groups take their agent."""
    return launcher._agents


class _LocalLease(Lease):
    def __init__(self, launcher: Local, spec: GroupSpec) -> None:
        self.local = is_dumpable()
        self._agents, self._ranks = agents_of(launcher), tuple(range(spec.world_size))
        # Imports that begin early may be repeated, so none of the user's code must run for them.
        self._expected = None if launcher.preload or callable(spec.env) else spec
        self._agent: AnyAgent | None = None

    def head_start(self) -> None:
        with contextlib.suppress(OSError):  # `acquire` meets it again, and can report it.
            self._agent = self._agents.take(self._expected)

    async def acquire(self, waiting: Callable[[str], None]) -> None:
        self._agent = self._agent or self._agents.take(self._expected)
        self.hosts = [local_host(self._agent, self._ranks)]

    async def release(self, *, failed: bool, broken: Sequence[Host]) -> Sequence[int]:
        return self._agents.give_back(self._agent, broken=bool(broken))
