"""Waits on a store, and in the constructors that meet others through one."""

import contextlib
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from ...diagnosis.operations import RENDEZVOUS
from ...oplog.layout import encode_detail
from ...oplog.writer import LogWriter
from ..patches import Function, wrap

#: torch's default limits. A wait that has one of these, or more, has none of its own.
_STORE_DEFAULT, _GROUP_DEFAULT = 300.0, 1800.0
_WAITS = ("wait", "get", "multi_get", "queue_pop", "barrier")
#: A connection to one of these stays on the host that makes it.
THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def without_prefixes(store: object) -> object:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def address_of(store: object) -> object:
    """A TCP store's host and port, or a file store's path. None for a store of another kind.

    It is equal on ranks that reach one store by one name, and differs for different stores.
    """
    store = without_prefixes(store)
    if not isinstance(store, dist.TCPStore):
        return getattr(store, "path", None)
    return socket.gethostname() if store.host in THIS_HOST else store.host, store.port


def own_limit(seconds: float) -> float:
    """0 for none."""
    return seconds if 0 < seconds < _GROUP_DEFAULT else 0.0


def limit_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    given = (each for each in (*args, *kwargs.values()) if isinstance(each, timedelta))
    return own_limit(next(given, timedelta()).total_seconds())


def install(
    log: LogWriter,
    is_ours: Callable[[object], bool],
    is_own_client: Callable[[object], bool],
    undo: contextlib.ExitStack,
) -> None:
    """Records those waits. `is_own_client` knows the client that is meant for the ranks alone.

    Any other client was made from an address, which an outside process may know as well. Only its
    timeout then shows that no key will come.
    """

    def waiting(name: str, wait: Function) -> Function:
        def wait_on_store(store: Any, /, *args: Any, **kwargs: Any) -> Any:
            first = next(iter((*args, *kwargs.values())), ())
            given = first[:4] if isinstance(first, list | tuple) else [first]
            detail = encode_detail(f"store.{name}", keys=tuple(str(key)[:128] for key in given))
            standing = store.timeout.total_seconds()
            counts = standing < _STORE_DEFAULT or not is_own_client(without_prefixes(store))
            limit = limit_among(args, kwargs) or ((standing or _GROUP_DEFAULT) if counts else 0.0)
            with log.waiting(log.wait_in(detail, limit, our_store=is_ours(store))):
                return wait(store, *args, **kwargs)

        return wait_on_store

    def meeting(meet: Function) -> Function:
        def meet_others(*args: Any, **kwargs: Any) -> Any:
            with log.waiting(log.wait_in(rendezvous, limit_among(args, kwargs))):
                return meet(*args, **kwargs)

        return meet_others

    rendezvous = encode_detail(RENDEZVOUS)
    for name in _WAITS:
        wrap(f"torch.distributed.Store.{name}", partial(waiting, name), undo)
    wrap("torch.distributed.TCPStore.__init__", meeting, undo)
    wrap("torch.distributed.ProcessGroupGloo.__init__", meeting, undo)
    wrap("torch.distributed.ProcessGroup.split_group", meeting, undo)
