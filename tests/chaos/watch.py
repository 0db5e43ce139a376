"""Strikes the watch's own processes while a healthy job runs, which must not notice.

python -m tests.chaos.watch --runs 200
"""

import argparse
import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.watching.launcher import Job, Launcher, processes_in
from tests.watching.test_hosts import send_junk

RANKS = 3
#: It trains until it is told to end, and checks every sum.
BODY = """
    pair = dist.new_group([0, 1])
    for step in range(10**9):
        dist.all_reduce(x := torch.tensor([step + rank, rank == 0 and os.path.exists("end")]))
        assert x[0] == 3 * step + 3
        if rank < 2: dist.barrier(pair)
        if x[1]: break
        time.sleep(0.01)
    dist.barrier(); dist.destroy_process_group(); mark(f"done{rank}")
"""
FAULTS = ("kill", "stop", "junk")


def ours(job):
    """Observers, from the first moment of their start."""

    def is_ours(process):
        with contextlib.suppress(psutil.Error, OSError):
            return "coordinator.watching.host.start" in process.cmdline()

    return list(filter(is_ours, processes_in(job.folder)))


def token_of(job):
    import torch.distributed as dist

    store = dist.TCPStore("127.0.0.1", job.port)
    known = store.check(["coordinator/judge"])
    return json.loads(store.get("coordinator/judge"))[2] if known else ""


def strike(job, fault, rng):
    """Returns what it has hit, or None if there was nothing to hit yet."""
    if not (found := ours(job)):
        return None
    with contextlib.suppress(psutil.Error, OSError):
        target = rng.choice(found)
        connections = target.net_connections()
        ports = [each.laddr.port for each in connections if each.status == "LISTEN"]
        follows = any(each.raddr and each.laddr.port not in ports for each in connections)
        what = "observer" if follows else "judge" if "coord" in target.name() else "starting"
        if fault != "junk":
            target.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            return what
        for port in ports:
            send_junk(port, token_of(job), rng)
            return what
    return None


def run_one(launcher, folder, seed):
    """Returns what was struck, and a complaint if there is one."""
    rng = random.Random(seed)
    fault = FAULTS[seed % len(FAULTS)]
    hosts = rng.randint(2 if fault == "junk" else 1, RANKS)
    with Job(launcher, folder) as job:
        job.start(BODY, RANKS, hosts=hosts, watch="kill=True, stall=30")
        time.sleep(rng.choice([rng.uniform(0, 0.4), rng.uniform(0, 2)]))
        deadline = time.monotonic() + 30
        while not (hit := strike(job, fault, rng)):
            assert time.monotonic() < deadline, f"nothing to strike:\n{job.output}"
        time.sleep(rng.choice([0, rng.uniform(0, 1.5)]))
        job.allow("end")
        statuses = job.ends()
        finished = len(list(folder.glob("done*")))
        said = [line for line in job.said if "unwatched" not in line and "not watched" not in line]
        # A rank may be named a straggler, as a busy machine can make it one.
        said = [line for line in said if "straggler" not in line]
        is_well = (statuses, finished, said) == ([0] * RANKS, RANKS, [])
        complaint = None if is_well and len(job.said) <= 2 else f"{statuses}\n{job.output}"
        return f"{fault} {hit}", complaint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    struck, broken = Counter(), 0
    with Launcher() as launcher, tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seed, options.seed + options.runs):
            what, complaint = run_one(launcher, Path(folder) / str(seed), seed)
            struck[what] += 1
            if complaint:
                broken += 1
                print(f"seed {seed}, {what}: {complaint}", flush=True)
    print(
        f"{options.runs - broken} of {options.runs} runs ended well: {dict(struck.most_common())}"
    )
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
