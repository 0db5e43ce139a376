"""Start a group of torch.distributed ranks, and never hang.

The names load on first use: every agent, and every pytest run, imports this package too.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from .protocol.version import VERSION as __version__

if TYPE_CHECKING:
    from .control.group import BlockingCalls, BlockingGroup, Calls, Group
    from .control.start import Starting, start, start_blocking
    from .control.streams import BlockingStream, Stream
    from .control.supervisor import Supervisor
    from .launchers.base import Launcher
    from .launchers.local import Local
    from .launchers.ray import Ray, RayActors
    from .protocol.errors import (
        CallError,
        CoordinatorError,
        FailureKind,
        GroupError,
        PeerLost,
        SpecError,
    )
    from .protocol.report import Inspection
    from .protocol.spec import GroupSpec, Phase, Timeouts
    from .protocol.status import Event, RankStatus, Status
    from .rank.context import Communicators, RankContext
    from .rank.peers import Hold, Peers, Reply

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
    "Timeouts",
    "__version__",
    "start",
    "start_blocking",
]

_HOMES = {
    "control.group": ("BlockingCalls", "BlockingGroup", "Calls", "Group"),
    "control.start": ("Starting", "start", "start_blocking"),
    "control.streams": ("BlockingStream", "Stream"),
    "control.supervisor": ("Supervisor",),
    "launchers.base": ("Launcher",),
    "launchers.local": ("Local",),
    "launchers.ray": ("Ray", "RayActors"),
    "protocol.errors": (
        "CallError",
        "CoordinatorError",
        "FailureKind",
        "GroupError",
        "PeerLost",
        "SpecError",
    ),
    "protocol.report": ("Inspection",),
    "protocol.spec": ("GroupSpec", "Phase", "Timeouts"),
    "protocol.status": ("Event", "RankStatus", "Status"),
    "rank.context": ("Communicators", "RankContext"),
    "rank.peers": ("Hold", "Peers", "Reply"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        home = next((home for home, names in _HOMES.items() if name in names), None)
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
