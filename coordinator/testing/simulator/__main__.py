"""Runs many simulations, or replays one."""

import sys
from collections import Counter
from typing import Annotated

import typer

from . import SimulationError, simulate

_MAX_FAILURES = 10


def main(
    runs: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 10_000,
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 0,
    replay: Annotated[
        int | None, typer.Option(min=0, help="Show one seed's every message.")
    ] = None,
) -> None:
    """Check the coordinator's promises under simulated faults."""
    if replay is not None:
        simulate(replay, log=print)
        return
    endings: Counter[str] = Counter()
    for each in range(seed, seed + runs):
        try:
            cause = simulate(each).cause
            endings[cause.kind if cause else "closed"] += 1
        except SimulationError as error:
            print(error, file=sys.stderr)
            endings["BROKEN"] += 1
            if endings["BROKEN"] == _MAX_FAILURES:
                break
    counter = ", ".join(f"{count} {ending}" for ending, count in endings.most_common())
    print(f"{endings.total()} runs from seed {seed}: {counter}")
    raise typer.Exit(1 if endings["BROKEN"] else 0)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
