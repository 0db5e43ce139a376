"""The agent's children: the exact status of each death, and a kill that leaves none."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Collection, Iterator

from ..protocol.messages import REAP_LIMIT
from ..system import processes


class Children:
    """SIGCHLD rather than a pidfd for each, because orphans that we never knew need reaping too."""

    def __init__(self) -> None:
        processes.become_subreaper()
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._early: dict[int, int] | None = None
        self._death = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        """A forked rank may die before we learn its pid. Keep such deaths for `watch`."""
        self._early = {}
        try:
            yield
        finally:
            self._early = None

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        if self._early and pid in self._early:
            self._loop.call_soon(on_exit, self._early.pop(pid))
        else:
            self._watchers[pid] = on_exit

    def signal(self, pid: int, number: int) -> None:
        if pid in self._watchers:
            processes.kill(pid, number)

    def reap(self) -> None:
        for pid, status in processes.reap():
            self._death.set()
            if on_exit := self._watchers.pop(pid, None):
                on_exit(status)
            elif self._early is not None:
                self._early[pid] = status

    async def _next_death(self) -> None:
        self._death.clear()
        with contextlib.suppress(TimeoutError):  # Look again: an orphan comes without a signal.
            async with asyncio.timeout(0.05):
                await self._death.wait()

    async def sweep(self, spare: Collection[int] = ()) -> tuple[int, ...]:
        """Kill and reap every descendant but `spare` and theirs. Returns what would not die."""
        began = self._loop.time()
        while left := (processes.children() | self._watchers.keys()) - set(spare):
            if (elapsed := self._loop.time() - began) >= REAP_LIMIT:
                break
            processes.kill_all(left, elapsed)
            await self._next_death()
        return tuple(sorted(left))
