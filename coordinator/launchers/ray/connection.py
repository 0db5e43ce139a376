"""This process's one connection to Ray: the caller's own, or one made for as long as we need it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError

from ...model.errors import SpecError, unreachable
from ...model.text import printable
from . import private
from .address import same_endpoint, why_no_head, why_not_an_address
from .embedded import EmbeddedCluster
from .placement import Node, name_nodes

#: Held while connecting or disconnecting, which takes seconds.
_turn = threading.Lock()
#: Held for an instant, around counts of users.
_counts = threading.Lock()
_ours: "Connection | None" = None


class Connection:
    """Counts its users. When the last has gone it undoes whatever we did to connect."""

    def __init__(self, embedded: EmbeddedCluster | None = None) -> None:
        self.embedded = embedded
        self.identity = _identity()
        self.head, self.node, _ = self.identity
        self._users = 1

    @property
    def is_current(self) -> bool:
        """Check before using Ray: after a `ray.shutdown()`, any call would start a new cluster."""
        return bool(ray.is_initialized()) and _identity() == self.identity

    @property
    def is_ours(self) -> bool:
        """Whether we called `ray.init`."""
        return self is _ours

    def share(self) -> "Connection":
        with _counts:
            self._users += 1
        return self

    def release(self) -> None:
        global _ours
        with _turn:
            with _counts:
                self._users -= 1
                if self._users or self is not _ours:
                    return
            try:
                if self.is_current:
                    ray.shutdown()
            finally:
                _ours = None
                if self.embedded:
                    self.embedded.stop()


def check_usable(address: str | None) -> None:
    """The mistakes that show before anything is started."""
    if ray.util.client.ray.is_connected():
        raise SpecError(
            "this process is connected through Ray Client, which is not supported: run it on a "
            "node of the cluster, for example with `ray job submit`"
        )
    if address is None and not ray.is_initialized():
        raise SpecError(
            "this process is not connected to Ray: call ray.init() first, or give Ray() the "
            "address 'host:port', 'auto', or 'local' for an embedded cluster"
        )
    # A connection of ours may be coming or going, so `connect` judges that case in its turn.
    if _turn.acquire(blocking=False):
        try:
            if _ours is None and ray.is_initialized():
                _check_same_cluster(address, embedded=False)
        finally:
            _turn.release()


def connect(address: str | None, check_cancelled: Callable[[], None]) -> Connection:
    """`check_cancelled` is called during waits, and raises to give up."""
    global _ours
    with _turn:
        check_cancelled()
        if _ours is not None and not _ours.is_current:  # The caller has shut it down.
            if _ours.embedded:
                _ours.embedded.stop()
            _ours = None
        if ray.is_initialized():
            _check_same_cluster(address, embedded=bool(_ours and _ours.embedded))
            return _ours.share() if _ours else Connection()
        if address is None:
            raise unreachable("this process has been disconnected from Ray")
        _ours = _embed(check_cancelled) if address == "local" else _join(address)
        return _ours


def live_nodes() -> dict[str, Node]:
    fields = ("NodeID", "NodeManagerHostname", "NodeManagerAddress", "Resources")
    nodes = name_nodes([tuple(map(node.get, fields)) for node in ray.nodes() if node["Alive"]])
    draining = private.draining_nodes()
    return {id: node._replace(draining=id in draining) for id, node in nodes.items()}


def result_of(ref: Any) -> Any:
    try:
        return ray.get(ref)
    except RayError as error:
        return error


def _identity() -> tuple[str, str, str]:
    context = ray.get_runtime_context()
    return context.gcs_address, context.get_node_id(), context.get_worker_id()


def _check_same_cluster(address: str | None, *, embedded: bool) -> None:
    head = _identity()[0]
    if address is None or address == "auto":
        return
    if not (embedded if address == "local" else same_endpoint(address, head)):
        raise SpecError(
            f"address is {address!r}, but this process is connected to the Ray cluster at {head}, "
            "and Ray allows one connection: leave the address out, or call ray.shutdown() first"
        )


def _join(address: str) -> Connection:
    variable = os.environ.get("RAY_ADDRESS") if address == "auto" else None
    if variable not in (None, "", "auto") and (mistake := why_not_an_address(variable)):
        raise unreachable(
            f"RAY_ADDRESS must be the head's 'host:port', or unset, not {variable!r}: {mistake}"
        )
    try:
        head = private.find_head(address) or address
    except ConnectionError:
        raise unreachable("no Ray cluster was found on this host or in RAY_ADDRESS") from None
    if reason := why_no_head(head):
        where = address if head == address else f"{address} ({head})"
        raise unreachable(f"no Ray cluster at {where}: {reason}")
    try:
        # In `ray.init`, some versions retry a refused token for 20 s and then hide the reason.
        private.ensure_token(create_token_if_missing=False)
        private.dial_head(address=head)
        _init(head)
    except AuthenticationError as error:
        ray.shutdown()
        raise unreachable(
            f"could not join the Ray cluster at {address}, because this process's token is missing "
            f"or wrong. Ray says: {printable(str(error))}"
        ) from None
    except Exception as error:
        ray.shutdown()
        raise unreachable(
            f"could not join the Ray cluster at {address}: {printable(str(error))}. The caller "
            "must run on one of its nodes, with the same versions of Ray and Python"
        ) from error
    return Connection()


def _embed(check_cancelled: Callable[[], None]) -> Connection:
    with contextlib.ExitStack() as on_error:
        cluster = EmbeddedCluster()
        on_error.callback(cluster.stop)
        address = cluster.wait_until_up(check_cancelled)
        on_error.callback(ray.shutdown)
        with private.settings(private.THIS_HOST_ONLY):
            _init(address)
        connection = Connection(cluster)
        on_error.pop_all()
    return connection


def _init(address: str) -> None:
    """Calls `ray.init`, but leaves SIGTERM to the caller, from whom Ray would take it twice over.

    It sets a Python handler on the main thread, so this never runs there. Its native crash handler
    aborts the process 3 s after a SIGTERM, and `ray.shutdown()` then resets the signal to default.
    """
    logger, thread = logging.getLogger(private.INIT_LOGGER), threading.get_ident()

    def is_news(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    # Uses up Ray 2.55's one FutureWarning about GPU variables, which we set for ranks ourselves.
    ray.util.log_once("ray_accel_env_var_override_on_zero")
    logger.addFilter(is_news)
    try:
        with private.settings(private.NO_CRASH_HANDLER):
            ray.init(address, log_to_driver=False, logging_level=logging.getLogger("ray").level)
    finally:
        logger.removeFilter(is_news)
