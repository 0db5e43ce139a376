"""Workers and probes for the supervisor's tests."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from coordinator import GroupSpec

SPEC = GroupSpec(2, process_group="none")


def note(log, line):
    with open(log, "a") as file:
        file.write(f"{line}\n")


def noted(log):
    return log.read_text().splitlines() if log.exists() else []


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.005)


def pid(ctx):
    return os.getpid()


def pids(status):
    return [rank.pid for rank in status.ranks]


def kill(status, rank=1):
    os.kill(status.ranks[rank].pid, signal.SIGKILL)


def die(ctx=None):
    os.kill(os.getpid(), signal.SIGKILL)


def kept_files(process_ids):
    """The inodes of the kept files that these processes hold open or have mapped."""
    found = set()
    for each in process_ids:
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{each}/maps").read_text().splitlines()
            found |= {int(line.split()[4]) for line in maps if "coordinator-kept" in line}
            for fd in Path(f"/proc/{each}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "coordinator-kept" in os.readlink(fd):
                        found.add(fd.stat().st_ino)
    return found


def all_kept_files():
    return kept_files(child.pid for child in psutil.Process().children(recursive=True))


class Model:
    """Notes each build of its weights in `log`."""

    def __init__(self, ctx, log, version=1, size=1000):
        def build():
            import torch

            note(log, f"{ctx.rank} v{version}")
            return {"w": torch.full((size,), float(version + ctx.rank))}

        self.ctx, self.version = ctx, version
        self.weights = ctx.keep(f"v{version}", build)

    def total(self):
        return self.ctx.tp.all_reduce(self.weights["w"][:1].clone()).item()

    def scribble(self):
        self.weights["w"].zero_()

    def held(self, gate):
        self.ctx.progress("held")
        wait_for_file(gate)
        return self.version

    def count(self, limit):
        for number in range(limit):
            yield self.version, number
