"""Start a group of torch.distributed ranks, and never hang.

The names load on first use: every agent, and every pytest run, imports this package too.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from .model.version import VERSION as __version__

if TYPE_CHECKING:
    from .control.api.group import BlockingCalls, BlockingGroup, Calls, Group
    from .control.api.start import Starting, start, start_blocking
    from .control.api.streams import BlockingStream, Stream
    from .control.supervision.calls import SupervisorCalls
    from .control.supervision.supervisor import Supervisor
    from .diagnosis.report.inspection import Inspection
    from .launchers.base import Launcher
    from .launchers.hosts.launcher import Hosts
    from .launchers.local import Local
    from .launchers.ray.launchers import Ray, RayActors
    from .model.errors import (
        CallError,
        CoordinatorError,
        FailureKind,
        GroupError,
        PeerLost,
        SpecError,
    )
    from .model.spec import GroupSpec, Phase, Timeouts
    from .model.status import Event, RankStatus, Status
    from .rank.context import Communicators, RankContext
    from .rank.peers.api import Hold, Peers
    from .rank.peers.reply import Reply
    from .watching.hook import watch

__all__ = [
    "BlockingCalls",
    "BlockingGroup",
    "BlockingStream",
    "CallError",
    "Calls",
    "Communicators",
    "CoordinatorError",
    "Event",
    "FailureKind",
    "Group",
    "GroupError",
    "GroupSpec",
    "Hold",
    "Hosts",
    "Inspection",
    "Launcher",
    "Local",
    "PeerLost",
    "Peers",
    "Phase",
    "RankContext",
    "RankStatus",
    "Ray",
    "RayActors",
    "Reply",
    "SpecError",
    "Starting",
    "Status",
    "Stream",
    "Supervisor",
    "SupervisorCalls",
    "Timeouts",
    "__version__",
    "start",
    "start_blocking",
    "watch",
]

_HOMES = {
    "control.api.group": "BlockingCalls BlockingGroup Calls Group",
    "control.api.start": "Starting start start_blocking",
    "control.api.streams": "BlockingStream Stream",
    "control.supervision.calls": "SupervisorCalls",
    "control.supervision.supervisor": "Supervisor",
    "diagnosis.report.inspection": "Inspection",
    "launchers.base": "Launcher",
    "launchers.hosts.launcher": "Hosts",
    "launchers.local": "Local",
    "launchers.ray.launchers": "Ray RayActors",
    "model.errors": "CallError CoordinatorError FailureKind GroupError PeerLost SpecError",
    "model.spec": "GroupSpec Phase Timeouts",
    "model.status": "Event RankStatus Status",
    "rank.context": "Communicators RankContext",
    "rank.peers.api": "Hold Peers",
    "rank.peers.reply": "Reply",
    "watching.hook": "watch",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        home = next((home for home, names in _HOMES.items() if name in names.split()), None)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if sys.platform != "linux" and home.startswith(("control", "launchers")):
            raise __getattr__("CoordinatorError")(
                f"rank-coordinator needs Linux, not {sys.platform}"
            )
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
        return value

    def __dir__():
        return __all__
