"""Runs plans in several lanes at once, with the CPUs loaded, within a count and a time."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.hosts_lane import HostsLane
from tests.chaos.lane import Lane

#: Spins until its standard input closes, so that it can't outlive us.
_SPIN = "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: sum(range(10**5))"


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--launcher", choices=("local", "hosts", "ray", "actors"), default="local")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first run's; the rest count up")
    parser.add_argument("--repeat", action="store_true", help="use the first seed for every run")
    parser.add_argument("--lanes", type=int, default=3, help="runs at once")
    parser.add_argument("--load", type=int, default=1, help="processes that only spin")
    parser.add_argument("--minutes", type=float, default=30, help="start no run after this")
    parser.add_argument("--cold", type=float, default=0.04, help="share that force a cold start")
    return parser.parse_args()


def main():
    args, began = parse(), time.monotonic()
    seeds = range(args.seed, args.seed + args.runs)
    seeds = itertools.repeat(args.seed, args.runs) if args.repeat else iter(seeds)
    results, left = [], []

    def work(_):
        lane = make_lane(args.cold, args.launcher)
        try:
            while time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
                results.append(result := lane.run(seed))
                if result.complaints:
                    print(f"seed {seed}:", *result.complaints, sep="\n  ", flush=True)
        finally:
            left.extend(lane.close())

    deadline = began + 60 * args.minutes
    with contextlib.ExitStack() as stack:
        make_lane = HostsLane if args.launcher == "hosts" else Lane
        if args.launcher in ("ray", "actors"):
            from tests.chaos.ray_lane import RayLane, confined

            make_lane = RayLane
            stack.enter_context(confined())
        for _ in range(args.load):
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _SPIN], stdin=subprocess.PIPE)
            )
        pool = stack.enter_context(ThreadPoolExecutor(args.lanes))
        try:
            list(pool.map(work, range(args.lanes)))
        finally:
            deadline = 0
    bad = [result.seed for result in results if result.complaints]
    struck = Counter(each for result in results for each in result.struck)
    print(f"{struck.total()} faults:", dict(struck.most_common()))
    print("endings:", dict(Counter(result.ending for result in results).most_common()))
    print(f"{len(results)} of {args.runs} runs in {time.monotonic() - began:.0f} s;", end=" ")
    print(f"{len(bad)} broke a promise {bad or ''}; left at the end: {left or 'nothing'}")
    return bool(bad or left or len(results) < args.runs)


if __name__ == "__main__":
    sys.exit(main())
