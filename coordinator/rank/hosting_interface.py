"""All that the rank runtime leaves to the place where the rank lives. `hosting/` fills it in."""

import abc
import contextlib
import math
import threading
from typing import Any

import torch

from ..protocol.messages import Identity, Setup

Scope = contextlib.AbstractContextManager[Any]


class Hosting(abc.ABC):
    #: Whether the rank is a thread of a process that is not ours.
    is_hosted = False
    #: The limit on connecting to the store and to each group, if below `Timeouts.collective`.
    setup_timeout = math.inf
    #: The limit on the first try at the store. Each further one is twice as long.
    first_store_attempt = math.inf

    @abc.abstractmethod
    def agent_lost(self) -> None:
        """Called on the side thread."""

    @abc.abstractmethod
    def apply_environment(self, identity: Identity, setup: Setup) -> None: ...

    @abc.abstractmethod
    def around_connect(self, backend: str, size: int) -> Scope:
        """While one process group is made."""

    @abc.abstractmethod
    def synchronize(self, gpu: torch.device) -> None: ...

    @abc.abstractmethod
    def leave(self) -> None:
        """Destroy the groups after a clean close."""

    def run_exit_hooks(self) -> None:  # noqa: B027
        """Those of `atexit`, if the process ends with the rank."""

    def other_threads(self) -> frozenset[threading.Thread]:
        """Those that are there when the rank begins, and are not its own."""
        return frozenset()

    def enable_stack_dump(self) -> int | None:
        """Returns the descriptor that a signal makes the rank write its stack to."""
        return None

    def around_phase(self, name: str) -> Scope:
        return contextlib.nullcontext()

    def around_store_connect(self) -> Scope:
        return contextlib.nullcontext()

    def default_gpu(self, local_rank: int, visible: int) -> int:
        return local_rank

    def has_threads(self) -> bool:
        """Whether there are any that the close must wait for."""
        return False

    def join_threads(self, limit: float | None) -> list[str]:
        """Describes those that outlast the limit."""
        return []
