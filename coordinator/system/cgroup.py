"""The kernel's count of processes that it killed for lack of memory."""

import contextlib
import itertools
import os
import re
from pathlib import Path

_MOST_CGROUPS = 256


def memory_cgroup(proc: Path = Path("/proc/self")) -> Path | None:
    """The folder of this process's memory cgroup, of version 1 or 2."""
    try:
        lines = (proc / "cgroup").read_text(errors="replace").splitlines()
        mounts = (proc / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return None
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
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE):
            return int(match[1])
    return None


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


def memory_limit(proc: Path = Path("/proc/self")) -> int | None:
    """In bytes; None when this cgroup itself sets none."""
    if folder := memory_cgroup(proc):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limit = int((folder / name).read_text())
                return limit if limit < 1 << 60 else None
    return None
