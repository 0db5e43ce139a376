"""This process's cgroups, of version 1 or 2: their limits, and their count of OOM kills."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .procfs import read

_MOST_CGROUPS = 256
_LIMIT = "memory.max", "memory.limit_in_bytes"


def memory_cgroup(proc: Path = Path("/proc/self")) -> Path | None:
    """The folder of this process's memory cgroup, of version 1 or 2."""
    lines, mounts = (read(f"{proc}/{name}").splitlines() for name in ("cgroup", "mountinfo"))
    paths = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    kind, path = ("cgroup", paths["memory"]) if "memory" in paths else ("cgroup2", paths.get(""))
    for mount in mounts:
        fields, _, filesystem = mount.partition(" - ")
        (root, target), (found, *_, options) = fields.split()[3:5], filesystem.split()
        wanted = found == kind and (kind == "cgroup2" or "memory" in options.split(","))
        # A container often sees only its own part of the tree, mounted as the whole.
        if wanted and path and Path(path).is_relative_to(root):
            return Path(target, Path(path).relative_to(root))
    return None


def _count(file: Path) -> int | None:
    match = re.search(r"^oom_kill (\d+)$", read(str(file)), re.MULTILINE)
    return int(match[1]) if match else None


def oom_kills(proc: Path = Path("/proc/self")) -> int | None:
    """For this process's cgroup and those below it; None where the kernel does not say."""
    if (folder := memory_cgroup(proc)) is None:
        return None
    if (total := _count(folder / "memory.events")) is not None:
        return total
    # Version 1 counts a kill only in the victim's own cgroup.
    below = itertools.islice(os.walk(folder), _MOST_CGROUPS)
    counts = [_count(Path(path, "memory.oom_control")) for path, _, _ in below]
    return sum(filter(None, counts)) if counts and counts[0] is not None else None


def _bytes_in(folder: Path, *names: str) -> int | None:
    for name in names:
        with contextlib.suppress(OSError, ValueError):  # The other version's file, or "max".
            number = int((folder / name).read_text())
            return number if number < 1 << 60 else None
    return None


def memory_limit(proc: Path = Path("/proc/self")) -> int | None:
    """In bytes; None when this cgroup itself sets none."""
    return _bytes_in(folder, *_LIMIT) if (folder := memory_cgroup(proc)) else None


def memory_left(proc: Path = Path("/proc/self")) -> int:
    """Bytes that can be had before an OOM kill, on this host and under each cgroup's limit."""
    free = re.findall(r"(?m)^(?:MemAvailable|SwapFree): +(\d+)", read("/proc/meminfo"))
    amounts = [1024 * sum(map(int, free))]
    for folder in (own, *own.parents) if (own := memory_cgroup(proc)) else ():
        if limit := _bytes_in(folder, *_LIMIT):
            used = _bytes_in(folder, "memory.current", "memory.usage_in_bytes") or 0
            # The kernel gives up its cache of files first. Version 1 lists its totals last.
            stat = read(f"{folder}/memory.stat")
            cache = re.findall(r"(?m)^(?:total_)?(\w*active_file) (\d+)", stat)
            amounts.append(limit - used + sum(map(int, dict(cache).values())))
    return max(min(amounts), 0)


def _quotas(root: Path, membership: str) -> Iterator[float]:
    """The CPU quota of our cgroup and of each one above it, for cgroups v2 and v1."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                text = " ".join((root / controllers / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def usable_cpus(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    return math.ceil(min([len(os.sched_getaffinity(0)), *_quotas(Path(root), read(membership))]))
