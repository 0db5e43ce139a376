"""Tools for testing distributed code: faults to inject, and a simulator of the protocol.

Ranks import this package to strike, and pytest to find the plugin, so names load on first use.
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
    "Fault": "faults",
    "InjectedError": "faults",
    "SimulationError": "simulator",
    "StartGroup": "start_group",
    "simulate": "simulator",
    "start": "injection",
    "start_blocking": "injection",
}

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for an export.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__():
        return list(__all__)
