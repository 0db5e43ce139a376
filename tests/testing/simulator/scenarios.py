"""Scenarios written by hand, for tests and benchmarks."""

from coordinator import Timeouts
from coordinator.model.spec import BUILT_IN_PHASES
from coordinator.testing.simulator.scenario import Scenario, SimRequest


def healthy(world_size: int, per_host: int = 8) -> Scenario:
    """Every built-in phase, a call and a close, with nothing going wrong."""
    ranks = range(world_size)
    hosts = tuple(tuple(ranks[first : first + per_host]) for first in ranks[::per_host])
    requests = (SimRequest("call", "call0", collective=True), SimRequest("close", "close"))
    return Scenario(hosts, BUILT_IN_PHASES[1:], requests, (), Timeouts())
