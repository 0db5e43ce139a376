"""All that we use of Ray beyond its public interface. Importing this checks that it is there."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import ray

from ...model.errors import CoordinatorError
from .placement import Resources

_TESTED = "2.61"


def _require(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise CoordinatorError(
            f"rank-coordinator does not work with Ray {ray.__version__}, which lacks {name}. "
            f"Install Ray {_TESTED}, or a newer rank-coordinator"
        ) from error


#: The logger through which `ray.init` reports its progress.
INIT_LOGGER: str = _require("ray._private.worker:logger.name")
#: Gives the "host:port" that an address such as "auto" stands for, or raises `ConnectionError`.
find_head = _require("ray._private.services:canonicalize_bootstrap_address")
#: Connects to the head at `address=`, and raises `AuthenticationError` if it refuses our token.
dial_head = _require("ray._raylet:GcsClient")
#: Raises if Ray needs a token and has none, unless it may make one (`create_token_if_missing=`).
ensure_token = _require(
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled"
)
_drain_deadlines = _require("ray._private.state:state.get_draining_nodes")
_free_resources = _require("ray._private.state:available_resources_per_node")
_worker = _require("ray._private.worker:global_worker")
_constants = _require("ray._private:ray_constants")
_require("ray._private.worker:global_worker.mode")

#: With this setting Ray's native crash handler leaves SIGTERM alone.
NO_CRASH_HANDLER = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True}
#: For joining an embedded cluster. Ray would swap 127.0.0.1 for this host's outside address, where
#: nothing listens. Under `uv run` it would copy the caller's folder, to rebuild the same Python.
THIS_HOST_ONLY = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
for _name in NO_CRASH_HANDLER | THIS_HOST_ONLY:
    _require(f"ray._private.ray_constants:{_name}")


@contextlib.contextmanager
def settings(changes: dict[str, bool]) -> Iterator[None]:
    """Changes settings of Ray's for a block. Ray reads their variables only when it is imported."""
    before = {name: getattr(_constants, name) for name in changes}
    vars(_constants).update(changes)
    try:
        yield
    finally:
        vars(_constants).update(before)


def draining_nodes() -> dict[str, float | None]:
    """The nodes that take no new work, each with the time at which it goes, if that is known."""
    return {id: milliseconds / 1000 or None for id, milliseconds in _drain_deadlines().items()}


def free_resources() -> dict[str, Resources]:
    return dict(_free_resources())


def in_worker() -> bool:
    """Whether this process runs an actor or a task, rather than a job's driver."""
    return bool(_worker.mode == ray.WORKER_MODE)


def start_head(folder: str, **options: Any) -> None:
    """Starts a new cluster that keeps its files in `folder`. `options` are for `ray.init`."""
    ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=folder, **options)
