"""Sends the code of test modules to ranks by value.

A function sent by name is imported afresh on the rank: without pytest's rewritten assertions, and
only if the rank can find its module. Sent by value, it carries the rewritten code.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

import cloudpickle
import pytest

from ..launchers.base import Launcher
from ..launchers.local import Local


def needs_by_value(config: pytest.Config, launcher: Launcher) -> bool:
    """Whether ranks might not be able to import a test module."""
    return not isinstance(launcher, Local) or config.getoption("importmode") == "importlib"


@contextlib.contextmanager
def pickling_by_value(item: pytest.Item, enabled: bool = True) -> Iterator[None]:
    """Inside, what the test's module and the conftest files define is pickled by value."""
    with contextlib.ExitStack() as undo:
        for module in _test_modules(item) if enabled else ():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _test_modules(item: pytest.Item) -> list[ModuleType]:
    plugins = item.config.pluginmanager.get_plugins()
    modules = [p for p in plugins if isinstance(p, ModuleType) and p.__name__.endswith("conftest")]
    if isinstance(item, pytest.Function):
        modules.append(item.module)
        # An inherited test may come from another module.
        modules.append(sys.modules.get(item.function.__module__, item.module))
    # cloudpickle already sends by value what it can't find by name.
    return [module for module in modules if sys.modules.get(module.__name__) is module]
