"""cloudpickle, changed so that a class sent back to its own process is not overwritten.

A class that travels by value keeps its identity, and each arrival sets all its attributes again. In
the process that defined it, that would bind its methods to a stale copy of their globals.
"""

import importlib
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import cloudpickle

from .gpu_tensors import reduce_from_gpu

_defined_here: "weakref.WeakSet[type]" = weakref.WeakSet()
_received: "weakref.WeakSet[type]" = weakref.WeakSet()


def _fill(cls: type, packed: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls not in _defined_here:
        _received.add(cls)
        set_state, state = packed
        set_state(cls, state)


def _is_special_module(value: object) -> bool:
    """cloudpickle fails on one with a class of its own, and so on code that uses `torch.ops`."""
    is_special = type(value) is not ModuleType and issubclass(type(value), ModuleType)
    return is_special and sys.modules.get(getattr(value, "__name__", "")) is value


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if moved := reduce_from_gpu(value):
            return moved
        if _is_special_module(value):
            return importlib.import_module, (value.__name__,)
        reduced = super().reducer_override(value)
        if type(reduced) is not tuple or len(reduced) < 6 or not isinstance(value, type):
            return reduced
        if value not in _received:
            _defined_here.add(value)
        make, arguments, state, items, pairs, set_state = reduced
        return make, arguments, (set_state, state), items, pairs, _fill
