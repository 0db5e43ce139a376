"""`coordinator inspect`, as a command, on 64 ranks of which one is stuck."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import coordinator
from tests.benchmarks.measure import Row, by_turns
from tests.support import pids_of, wait_until, world_sum

RANKS, STUCK = 64, 17


def step(ctx, gate):
    while ctx.rank == STUCK and not gate.exists():
        time.sleep(0.05)
    return world_sum(ctx)


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "coordinator", *arguments], text=True)


def run():
    spec = coordinator.GroupSpec(RANKS, device="cpu", timeouts=coordinator.Timeouts(heartbeat=600))
    with tempfile.TemporaryDirectory() as folder, coordinator.start_blocking(spec) as group:
        result, pid = group.submit(step, gate := Path(folder, "gate")), str(os.getpid())
        wait_until(lambda: f"for rank {STUCK} in" in command("inspect", pid))
        actions = [lambda: command("inspect", pid), lambda: command("--help")]
        ours, floor = by_turns(actions, rounds=9)
        os.kill(stuck := pids_of(group)[STUCK], signal.SIGSTOP)
        (stopped,) = by_turns(actions[:1], rounds=9)
        os.kill(stuck, signal.SIGCONT)
        gate.touch()
        result.result()
    return [
        Row(f"`inspect`, {RANKS} ranks", "s", ours, floor_name="`--help`", floor=floor),
        Row("The same, one stopped", "s", stopped),
    ]
