"""`ctx.peers`."""

import operator
import os
import sys
from collections.abc import Callable
from typing import Any, Self

from ...model.errors import CallError
from .messages import Target
from .messenger import Messenger
from .reply import Reply


class Hold:
    """Keeps the group from counting as quiet until it is released."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release

    def release(self) -> None:
        """From any thread, or a finaliser. Only the first call counts."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class Peers:
    """Messages to any rank, from any thread. Raises `CallError`, or `PeerLost` after the end."""

    def __init__(self, messenger: Messenger, world_size: int) -> None:
        self._messenger = messenger
        self._world_size = world_size
        self._pid = os.getpid()

    def send(self, rank: int, target: Target, *args: Any) -> None:
        """Run `target(*args)` on `rank`. Nobody waits for it; if it raises, the group aborts."""
        self._messenger.send(self._check(rank, target), target, args)

    def call(self, rank: int, target: Target, *args: Any) -> Reply:
        """Run `target(*args)` on `rank`. The future gets its result or its exception."""
        return self._messenger.request(self._check(rank, target), target, args)

    def hold(self, name: str | None = None) -> Hold:
        """Count outside work, such as a timer, as unfinished. Reports show `name`."""
        caller = sys._getframe(1)
        place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        label = "" if name is None else f" {name!r}"
        return Hold(self._messenger.hold(f"hold{label} from {caller.f_code.co_name} ({place})"))

    def _check(self, rank: int, target: Target) -> int:
        if os.getpid() != self._pid:
            raise CallError("ctx.peers works only in the rank's own process, not in a forked child")
        if not (isinstance(target, str) or callable(target)):
            raise TypeError(f"target must be a method's name or a function, not {target!r}")
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"rank must be a whole number, not {rank!r}")
        if not 0 <= (number := operator.index(rank)) < self._world_size:
            raise ValueError(f"rank must be from 0 to {self._world_size - 1}, not {number}")
        return number
