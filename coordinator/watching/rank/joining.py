"""Makes this process a watched rank when it begins `init_process_group`."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse

from ...probe.patches import Function
from ...probe.probe import Probe
from ...probe.record.groups import PRETENDING
from .. import local_socket
from ..messages import LARGEST_JOB, Arrival, StoreAddress
from ..settings import WatchSettings
from .session import WatchedRank, store_address


class _Place(NamedTuple):
    rank: int
    size: int
    store: StoreAddress


_current: WatchedRank | None = None
#: The place that was taken at the rendezvous of the call that is under way.
_met_at: _Place | None = None
_is_making = _has_joined = False


def at_url(url: str, rank: int, size: int, settings: WatchSettings) -> None:
    """Joins before the store exists, so that a wait for the other ranks is seen too."""
    global _met_at
    _met_at = place = _read_url(url, rank, size)
    if place:
        _join(place, settings)


def at_store(
    make: Function, args: tuple[Any, ...], kwargs: dict[str, Any], settings: WatchSettings
) -> Callable[[], Any]:
    """Joins if the store came from elsewhere. Returns what goes on to make the default group."""
    global _met_at
    then = partial(make, *args, **kwargs)
    given = inspect.signature(make).bind(*args, **kwargs).arguments
    if _is_making or given["backend"] in PRETENDING:
        return then
    if given["backend"] == "mpi":
        raise NotImplementedError("torch's MPI backend meets at no store")
    place = _Place(given["group_rank"], given["group_size"], store_address(given["store"]))
    has_joined, _met_at, before = place == _met_at, None, _current
    if not has_joined:
        _join(place, settings)
    if (rank := _current) is None:
        return then
    rank.has_own_client = has_joined
    if rank is not before:  # Its hooks are newer than this call, which must pass through them.
        outermost = vars(sys.modules[make.__module__])[make.__name__]
        then = partial(outermost, *args, **kwargs)
    return partial(_make_world, rank, then)


def _make_world(rank: WatchedRank, make: Callable[[], Any]) -> Any:
    global _is_making
    _is_making = True
    try:
        return make()
    finally:
        _is_making = False
        rank.has_made_the_world()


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


def _join(place: _Place, settings: WatchSettings) -> None:
    """Each default group is watched as a job of its own, since it may have other members."""
    global _current, _has_joined
    arrival = Arrival(place.rank, place.size, place.store, settings, is_first=not _has_joined)
    if not _has_joined:
        _has_joined = True
        threading._register_atexit(_tell_of_an_error)  # type: ignore[attr-defined]
    earlier, _current = _current, None
    if earlier:
        earlier.move_on()
    if place.size > LARGEST_JOB:
        raise ValueError(f"the job has more than {LARGEST_JOB:,} ranks")
    if place.size > 1 and not Probe.in_use:  # A rank that we have started has a probe already.
        _current = WatchedRank(arrival)
    elif settings.command:
        with contextlib.suppress(OSError):  # The command is on another host.
            local_socket.connect(settings.command, 1).close()


def _tell_of_an_error() -> None:
    """Runs before the exit joins threads and calls the job's own `atexit` handlers."""
    if _current:
        _current.tell_of_an_error()
