"""A lane with a Ray cluster of its own, which outlives its callers and so shows what they left."""

import contextlib
import os

import psutil

from tests.chaos.lane import ENVIRON, Lane
from tests.chaos.ray_caller import HOLDER, ours_under
from tests.ray_fixtures import Network, SharedCluster


@contextlib.contextmanager
def confined():
    """Threads that start meanwhile have a network with no way out, where privileges allow."""
    os.environ.update(ENVIRON)
    with contextlib.closing(Network()) as network, network.entered():
        yield


class RayLane(Lane):
    def __init__(self, cold_share, launcher):
        super().__init__(cold_share, launcher)
        self._cluster = SharedCluster()
        self._arguments += [self._cluster.address, str(self._cluster.pid)]

    def close(self):
        with contextlib.closing(self._cluster):
            return super().close()

    def _holder(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            found = (each for each in ours_under(self._cluster.pid) if HOLDER in each.name())
            return next(found, None)

    def _ours(self):
        return list({*super()._ours(), *ours_under(self._cluster.pid)})

    def _leftovers(self, landed):
        left = super()._leftovers(landed)
        if any((strike.target, strike.action) == ("caller", "kill") for strike, _ in landed):
            return left
        holders = [name for name in left if HOLDER in name]
        return [name for name in left if not name.startswith("ray::")] + holders[1:]
