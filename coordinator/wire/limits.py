"""Names the limit of this host that an error ran into."""

import contextlib
import os
import resource


def _limit(which: int) -> str:
    soft, _ = resource.getrlimit(which)
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)


def shm_notes() -> tuple[str, ...]:
    with contextlib.suppress(OSError):
        disk = os.statvfs("/dev/shm")
        size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if size and free < min(size // 10, 64 << 20):
            return (
                f"/dev/shm is full: {free >> 20} of {size >> 20} MiB free. "
                "Enlarge it, for example with docker run --shm-size.",
            )
    return ()


def notes_for(text: str) -> tuple[str, ...]:
    """What this host can add to an error with this text."""
    text = text.lower()
    if "too many open files" in text:
        limit = _limit(resource.RLIMIT_NOFILE)
        return (f"The limit on open files (RLIMIT_NOFILE, ulimit -n) is {limit}. Raise it.",)
    if "can't start new thread" in text or "resource temporarily unavailable" in text:
        return (
            "The limit on processes and threads (RLIMIT_NPROC, ulimit -u) is "
            f"{_limit(resource.RLIMIT_NPROC)}. Check it and the cgroup's pids.max.",
        )
    if "no space left" in text or "shared memory" in text:
        return shm_notes()
    return ()
