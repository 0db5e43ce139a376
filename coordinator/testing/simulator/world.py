"""What all parts of one simulated run share."""

import random
from collections.abc import Callable

from .clock import Clock
from .fabric import Fabric
from .oracle import Oracle
from .scenario import Scenario

Log = Callable[[str], None] | None
#: What ranks do when their collective breaks. NCCL's may never notice.
_MIXED = ("raises", "aborts", "exits", "waits")
_VICTIMS = (("raises",), ("raises",), _MIXED, ("exits",), ("waits",))


def _victim_styles(scenario: Scenario, rng: random.Random) -> tuple[str, ...]:
    """A victim that exits without a word can be told from a cause only by the culprit's report.

    That never comes if the culprit is a script that ended well, or is stopped as it cleans up.
    """
    styles = rng.choice(_VICTIMS)
    struck = {(fault.kind, fault.rank) for fault in scenario.faults}
    muted = any(("stop", rank) in struck for kind, rank in struck if kind == "raise_late")
    if muted or any(request.kind == "script" for request in scenario.requests):
        return tuple(style for style in styles if style != "exits") or ("aborts",)
    return styles


class World:
    def __init__(self, scenario: Scenario, rng: random.Random, log: Log) -> None:
        self.scenario, self.rng, self.random, self._log = scenario, rng, rng.random, log
        self.clock = Clock()
        self.oracle = Oracle(scenario.world_size)
        self.fabric = Fabric(self.clock, rng, scenario.world_size)
        self.everyone = tuple(range(scenario.world_size))
        self.requests = {request.name: request for request in scenario.requests}
        self.victim_styles = _victim_styles(scenario, rng)
        #: The kinds of fault that have fired.
        self.struck: list[str] = []
        self._planted = {(each.rank, each.step): each.kind for each in scenario.faults}

    def note(self, who: str, what: object) -> None:
        if self._log:
            self._log(f"{self.clock.now:9.4f} {who} {what}")

    def fault_for(self, rank: int, step: str) -> str | None:
        if kind := self._planted.get((rank, step)):
            self.struck.append(kind)
            self.note(f"FAULT on rank {rank}:", kind)
        return kind
