"""Makes this process a watched rank when it begins `init_process_group`."""

import contextlib
import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse

from ...probe.patches import Function
from ...probe.probe import Probe
from ...probe.record.groups import PRETENDING
from ...system import local_socket
from ..messages import LARGEST_JOB, Arrival, StoreAddress
from ..settings import WatchSettings
from .session import WatchedRank, store_address


class _Place(NamedTuple):
    rank: int
    size: int
    store: StoreAddress


class Joiner:
    """A process has one. Each default group is a job of its own, as its members may differ."""

    def __init__(self, hook_again: Callable[[contextlib.ExitStack], None]) -> None:
        """`hook_again` puts the call of `at_store` around the hooks of a new rank."""
        self._hook_again = hook_again
        self._current: WatchedRank | None = None
        #: The place that was taken at the rendezvous of the call that is under way.
        self._met_at: _Place | None = None
        self._is_making = False
        #: By size: the default groups that this process has begun.
        self._begun: Counter[int] = Counter()
        # This runs before the exit joins threads and calls the job's own `atexit` handlers.
        threading._register_atexit(self._tell_of_an_error)  # type: ignore[attr-defined]

    def at_url(self, url: str, rank: int, size: int, settings: WatchSettings) -> None:
        """Joins before the store exists, so that a wait for the other ranks is seen too."""
        self._met_at = place = _read_url(url, rank, size)
        if place:
            self._join(place, settings)

    def at_store(
        self, make: Function, args: tuple[Any, ...], kwargs: dict[str, Any], settings: WatchSettings
    ) -> Function:
        """Joins if the store came from elsewhere. Returns what goes on in the place of `make`."""
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        if self._is_making or given["backend"] in PRETENDING:
            return make
        if given["backend"] == "mpi":
            raise NotImplementedError("torch's MPI backend meets at no store")
        place = _Place(given["group_rank"], given["group_size"], store_address(given["store"]))
        has_joined, self._met_at = place == self._met_at, None
        if not has_joined:
            self._join(place, settings)
            make = vars(sys.modules[make.__module__])[make.__name__]  # With the new rank's hooks.
        if self._current:
            self._current.has_own_client = has_joined
        return partial(self._make_world, make)

    def _make_world(self, make: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._is_making = True
        try:
            return make(*args, **kwargs)
        finally:
            self._is_making = False
            if self._current:
                self._current.has_made_the_world()

    def _join(self, place: _Place, settings: WatchSettings) -> None:
        arrival = Arrival(*place, settings, not self._begun, self._begun[place.size])
        self._begun[place.size] += 1
        earlier, self._current = self._current, None
        if earlier:
            earlier.move_on()
        if place.size > LARGEST_JOB:
            raise ValueError(f"the job has more than {LARGEST_JOB:,} ranks")
        if place.size > 1 and not Probe.in_use:  # A rank that we have started has a probe already.
            self._current = WatchedRank(arrival, self._hook_again)
        elif settings.command:
            with contextlib.suppress(OSError):  # The command is on another host.
                local_socket.connect(settings.command, 1).close()

    def _tell_of_an_error(self) -> None:
        if self._current:
            self._current.tell_of_an_error()


def _read_url(url: str, rank: int, size: int) -> _Place | None:
    """As torch will read it. None for a scheme of another's, and for a mistake that torch names."""
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):  # Such a mistake.
        parts = urlparse(url)
        query, environ = dict(parse_qsl(parts.query)), os.environ if parts.scheme == "env" else {}
        rank = int(query.get("rank") or environ["RANK"]) if rank == -1 else int(rank)
        size = int(query.get("world_size") or environ["WORLD_SIZE"]) if size == -1 else int(size)
        if parts.scheme == "env":
            store = StoreAddress(environ["MASTER_ADDR"], int(environ["MASTER_PORT"]))
            return _Place(rank, size, store)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return _Place(rank, size, StoreAddress(parts.hostname, parts.port))
        if parts.scheme == "file" and parts.path:
            return _Place(rank, size, StoreAddress(path=os.path.abspath(parts.path)))
    return None
