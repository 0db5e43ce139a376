"""Hooks a rank's operations in torch, to record them and reroute them as its spec asks."""

import contextlib
from typing import NamedTuple

from ..oplog.writer import LogWriter
from ..protocol.messages import Identity, Setup
from .context import RankContext
from .record.recorder import Recorder
from .reroute.groups import Introduction, ReroutedGroups
from .reroute.hooks import Rerouter
from .startup.our_store import OurStore


class TorchHooks(NamedTuple):
    recorder: Recorder
    rerouted: ReroutedGroups | None


def install(
    ctx: RankContext, identity: Identity, setup: Setup, log: LogWriter, undo: contextlib.ExitStack
) -> TorchHooks:
    spec, rerouted = setup.settings.spec, None
    if spec.custom_all_reduce == "always":
        own = Introduction(setup.settings.group, ctx.rank, identity.host_index)
        rerouter = Rerouter(own, log, ctx._notice)
        rerouter.install(undo)
        rerouted = rerouter.groups
    recorder = Recorder(ctx, log, undo)
    if spec.record:
        recorder.start(OurStore(setup.store, identity).serves)
    return TorchHooks(recorder, rerouted)
