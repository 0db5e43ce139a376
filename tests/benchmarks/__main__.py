"""`python -m tests.benchmarks [NAME ...]` runs benchmarks, each in a process of its own.

Without names it runs them all and rewrites the figures in docs/performance.md. With `--write` it
rewrites only those of the named ones.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.benchmarks import measure, page

NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    for name in arguments.names or NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows = pool.submit(measure.run, name).result()
        if not rows:
            print(f"{name}: skipped, since what it measures is not installed")
            continue
        print(page.section(name, rows), flush=True)
        if arguments.write or not arguments.names:
            page.write(name, rows)


if __name__ == "__main__":
    main()
