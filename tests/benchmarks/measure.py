"""What every benchmark returns, and how it samples."""

import importlib
import statistics
import time
from dataclasses import dataclass, field


@dataclass
class Row:
    """Our samples beside a peer's from the same run. Lower is better unless `higher` is set."""

    name: str
    unit: str
    ours: list[float]
    peer_name: str = ""
    peer: list[float] = field(default_factory=list)
    #: What no implementation could beat, or what ours costs without the feature.
    floor_name: str = ""
    floor: list[float] = field(default_factory=list)
    higher: bool = False

    @property
    def ratio(self):
        if not self.peer:
            return None
        ours, peer = statistics.median(self.ours), statistics.median(self.peer)
        return ours / peer if self.higher else peer / ours


def sample(action, *, rounds=7, repeat=1, scale=1.0):
    """Seconds per `action()`, times `scale`: the mean of `repeat` calls for each round."""
    samples = []
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(repeat):
            action()
        samples.append((time.perf_counter() - began) / repeat * scale)
    return samples


def by_turns(actions, *, rounds, **options):
    """`sample` for each action, in alternating rounds, since a shared machine's speed drifts."""
    turns = [[sample(action, rounds=1, **options)[0] for action in actions] for _ in range(rounds)]
    return list(map(list, zip(*turns, strict=True)))


def run(name):
    return importlib.import_module(f"tests.benchmarks.bench_{name}").run()
