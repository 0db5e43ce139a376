"""The wait for ranks' processes to exit by themselves, once the group has closed cleanly.

Their work is done and only destructors are left, so nothing that happens now fails the group.
"""

from collections.abc import Callable, Iterable

from ..model.text import describe_exit, name_ranks
from .commands import Command, Emit
from .messages import Exited

#: The least time for what follows a wait for threads, and for the exits.
RESERVE = 2.0


class ExitWaiter:
    def __init__(self, out: Callable[[Command], None]) -> None:
        self._out = out
        self._running: set[int] = set()
        self._deadline: float | None = None

    def expect(self, ranks: Iterable[int]) -> None:
        self._running.update(ranks)

    def begin(self, now: float, deadline: float) -> None:
        self._deadline = max(deadline, now + RESERVE)

    def exited(self, exit: Exited) -> None:
        if exit.rank in self._running and exit.status:
            text = f"rank {exit.rank} {describe_exit(exit.status)} in its destructors"
            self._out(Emit("notice", "close", exit.rank, f"{text}, after its work was done"))
        self._running.discard(exit.rank)

    def are_over(self, now: float) -> bool:
        if self._deadline is None or (self._running and now < self._deadline):
            return False
        if self._running:
            text = f"killing {name_ranks(self._running)}, still in destructors at Timeouts.drain"
            self._out(Emit("notice", "close", None, text))
        return True
