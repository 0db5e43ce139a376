"""Tools for testing distributed code: faults to inject, and a simulator of the protocol.

Ranks import this package to fire faults, and pytest to find the plugin, so names load on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .faults import Fault, InjectedError
    from .injection import start, start_blocking
    from .simulator import SimulationError, simulate
    from .start_group import StartGroup

__all__ = [
    "Fault",
    "InjectedError",
    "SimulationError",
    "StartGroup",
    "simulate",
    "start",
    "start_blocking",
]

_HOMES = {
    "faults": ("Fault", "InjectedError"),
    "injection": ("start", "start_blocking"),
    "simulator": ("SimulationError", "simulate"),
    "start_group": ("StartGroup",),
}

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for an export.

    def __getattr__(name):
        for home in (home for home, names in _HOMES.items() if name in names):
            return getattr(importlib.import_module(f".{home}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return list(__all__)
