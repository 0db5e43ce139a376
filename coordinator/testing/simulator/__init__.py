"""The real protocol code on a virtual clock, against simulated hosts and seeded faults.

`python -m coordinator.testing.simulator --runs N` checks the five promises in N runs.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

from ...diagnosis.evidence import Verdict
from ...protocol.machine import Machine
from .scenario import draw
from .simulation import Simulation
from .supervision import SupervisionSimulation


class SimulationError(AssertionError):
    """The run of `seed` broke a promise, or raised: see `what`, and `__cause__`."""

    def __init__(self, seed: int, what: str) -> None:
        super().__init__(seed, what)
        self.seed, self.what = seed, what

    def __str__(self) -> str:
        replay = f"python -m {__name__} --replay {self.seed}"
        return f"seed {self.seed}: {self.what}\nreplay it with: {replay}"


class Outcome(NamedTuple):
    #: None after a clean close.
    cause: Verdict | None
    #: The kinds of fault that fired.
    struck: tuple[str, ...]
    seconds: float


def simulate(
    seed: int,
    *,
    machine: Callable[..., Machine] = Machine,
    log: Callable[[str], None] | None = None,
) -> Outcome:
    """One run of a group, then one of a supervisor, both decided by `seed`.

    `log` gets a line for each event. The outcome is the group's. Raises `SimulationError`.
    """
    rng = random.Random(seed)
    scenario = draw(rng)
    if log:
        log(str(scenario))
    world = Simulation(scenario, rng, machine, log)
    try:
        world.run()
        SupervisionSimulation(random.Random(seed), log).run()
    except Exception as error:
        what = str(error) if isinstance(error, AssertionError) and error.args else repr(error)
        raise SimulationError(seed, what) from error
    return Outcome(world.oracle.cause, tuple(world.struck), world.clock.now)
