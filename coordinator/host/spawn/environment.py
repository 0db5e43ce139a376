"""The variables that a rank starts with."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from ...protocol.messages import Launch


def _quotas(root: Path, membership: str) -> Iterator[float]:
    """The CPU quota of our cgroup and of each one above it, for cgroups v2 and v1."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((root / controllers / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def usable_cpus(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    limits: list[float] = [len(os.sched_getaffinity(0))]
    with contextlib.suppress(OSError):
        limits += _quotas(Path(root), Path(membership).read_text())
    return math.ceil(min(limits))


def for_ranks(launch: Launch, interface: str) -> list[dict[str, str]]:
    """For each seat: the whole environment of a process of ours, or a hosted rank's additions."""
    network = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    # A group of one host is on loopback, where its ranks' own groups with other hosts can't be.
    defaults = {} if launch.address is None else network
    inherited = {**defaults, **{n: launch.environ[n] for n in network if n in launch.environ}}
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // len(launch.slots)))}
    return [
        {
            **({} if slot.hosted else {**threads, **launch.environ}),
            **(network if launch.interface else inherited),
            **({} if slot.hosted else _RESTARTS),
            **slot.env,
            **torchrun_variables(launch, slot.rank, local_rank),
        }
        for local_rank, slot in enumerate(launch.slots)
    ]


_RESTARTS = {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}


def torchrun_variables(launch: Launch, rank: int, local_rank: int) -> dict[str, str]:
    """Those that the host knows. The rank adds the store's address when it learns it."""
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": launch.world_size,
        "LOCAL_WORLD_SIZE": len(launch.slots),
        "GROUP_RANK": launch.host_index,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": launch.world_size,
        "ROLE_NAME": "default",
    }
    return {name: str(value) for name, value in values.items()}
