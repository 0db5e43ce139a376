"""Names the limit of this host that an error ran into."""

import contextlib
import os
import re
import resource

from .syscalls import memfd_create

_SHM = re.compile(r"shared memory|/dev/shm/|</torch_\d")


def _limit(which: int) -> str:
    soft, _ = resource.getrlimit(which)
    return "unlimited" if soft == resource.RLIM_INFINITY else str(soft)


def require_descriptors(count: int) -> None:
    """Raises `OSError` unless that many are free. asyncio's half-made loop prints a traceback."""
    with contextlib.ExitStack() as closing:
        for _ in range(count):
            closing.callback(os.close, memfd_create("coordinator-probe"))


def shm_notes(*, refused: bool = False) -> tuple[str, ...]:
    """If it is nearly full, or has `refused` an allocation, which leaves it as empty as before."""
    with contextlib.suppress(OSError):  # There is no /dev/shm.
        disk = os.statvfs("/dev/shm")
        size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        full = free < min(size // 10, 64 << 20)
        if size and (full or refused):
            return (
                f"/dev/shm is {'full' if full else 'too small'}: {free >> 20} of {size >> 20} MiB "
                "free. Enlarge it, for example with docker run --shm-size.",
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
    no_space, about_shm = "no space left" in text, _SHM.search(text)
    if no_space or about_shm:
        return shm_notes(refused=bool(no_space and about_shm))
    return ()
