"""Keeps vLLM's workers from leaving anything in /dev/shm.

vLLM unlinks its segments in destructors, which a killed rank never runs. Once every member has
mapped one, it needs no name.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed

from ...probe.patches import Function, replace
from .collectives import vllm_groups


def _naming(make_name: Function) -> Function:
    def group_name(*args: Any) -> str:
        """Ranks share memory if their names agree, so it tells hosts apart too."""
        ours = f"coordinator-{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ['GROUP_RANK']}"
        return f"{ours}-{make_name(args[-1])}".replace(":", "")  # The tracker splits at these.

    return group_name  # For a static method, which is called on the class and on instances.


def _tracking(create: Function) -> Function:
    def create_and_join(segments: Any) -> Any:
        name = f"/{segments.group_name}_{segments.communicator.rank}"
        resource_tracker.register(name, "shared_memory")  # For a death before the others have come.
        handle = create(segments)
        os.unlink(f"/dev/shm{name}")
        resource_tracker.unregister(name, "shared_memory")
        return handle

    return create_and_join


@contextlib.contextmanager
def unnamed() -> Iterator[None]:
    """Around the making of vLLM's groups."""
    with contextlib.ExitStack() as undo:
        replace(_CPUSHMDistributed, "make_group_name", _naming, undo)
        replace(_CPUSHMDistributed, "_init_cpu_shm", _tracking, undo)
        yield
    for group in vllm_groups():
        ring = getattr(group.mq_broadcaster, "buffer", None)
        if ring and ring.is_creator:
            ring.shared_memory.unlink()
            ring.is_creator = False


class HostLock:
    """Shared by a host's ranks. It locks their agent's folder in /proc, so it leaves no file."""

    def __init__(self) -> None:
        self._fd = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)

    def __enter__(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def __exit__(self, *exc_info: object) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)
