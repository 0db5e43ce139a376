"""Runs every rank on this host."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..model.errors import SpecError
from ..model.spec import GroupSpec
from ..system.processes import is_dumpable
from .agents import AgentProcess, AnyAgent, expected_launch, local_host
from .base import Host, Launcher, Lease


@dataclass(eq=False, kw_only=True)
class Local(Launcher):
    """Ranks on this host, forked from a template that has imported torch and `preload`."""

    #: An agent serves one group at a time, so that every orphan it inherits is that group's.
    _idle: list[AnyAgent] = field(default_factory=list, init=False, repr=False)
    #: Whether ranks get this process's standard input.
    _stdin: bool = field(default=False, init=False, repr=False)

    def warm_up(self, spec: GroupSpec) -> None:
        """Begin the imports for a group like `spec` and return, so that they overlap the caller's.

        The launcher must be held open. It does nothing if it is warm already, or never forks.
        """
        if not isinstance(spec, GroupSpec):
            raise SpecError(f"spec must be a GroupSpec, not {spec!r}")
        if not self._holders:
            raise SpecError("warm_up() needs a launcher that is held open by `with`")
        if not self._idle and (agent := self._start_for(spec)) and not self._keep(agent):
            agent.stop()

    def _start_for(self, spec: GroupSpec) -> AgentProcess | None:
        try:
            expected = expected_launch(spec, self)
            return expected and AgentProcess(expected=expected, stdin=self._stdin)
        except OSError:  # The start meets it again, and can report it.
            return None

    def _lease(self, spec: GroupSpec) -> Lease:
        return _LocalLease(self, spec)

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for agent in idle:
            agent.stop()

    def _take(self, spec: GroupSpec | None = None) -> AnyAgent:
        """A new agent begins the imports for `spec` at once."""
        while True:
            with self._lock:
                agent = self._idle.pop() if self._idle else None
            if agent is None:
                return (spec and self._start_for(spec)) or AgentProcess(stdin=self._stdin)
            if agent.alive:
                return agent
            agent.stop()

    def _keep(self, agent: AnyAgent) -> bool:
        with self._lock:
            if self._holders:
                self._idle.append(agent)
            return bool(self._holders)


class _LocalLease(Lease):
    def __init__(self, launcher: Local, spec: GroupSpec) -> None:
        self.local = is_dumpable()
        self._launcher, self._ranks = launcher, tuple(range(spec.world_size))
        # Imports that begin early may be repeated, so none of the user's code must run for them.
        self._expected = None if launcher.preload or callable(spec.env) else spec
        self._agent: AnyAgent | None = None

    def head_start(self) -> None:
        with contextlib.suppress(OSError):  # `acquire` meets it again, and can report it.
            self._agent = self._launcher._take(self._expected)

    async def acquire(self, waiting: Callable[[str], None]) -> None:
        self._agent = self._agent or self._launcher._take(self._expected)
        self.hosts = [local_host(self._agent, self._ranks)]

    async def release(self, *, failed: bool, broken: Sequence[Host]) -> Sequence[int]:
        if self._agent is None or (not broken and self._launcher._keep(self._agent)):
            return ()
        return self._agent.stop()  # Bounded, and the loop has nothing else left to do.
