"""Looks for the user's code without running any of it, since that would import torch."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from ..model.errors import SpecError
from ..model.text import nearest


def find_module(name: str, folders: Sequence[str]) -> ModuleSpec:
    """Where `import name` would look, with `folders` first on the path. Raises `SpecError`."""
    top, *rest = parts = name.split(".")
    if not all(parts):
        raise SpecError(f"{name!r} is not a module's name")
    spec = PathFinder.find_spec(top, list(folders))
    # A bare folder gives way to an installed package.
    if top != "__main__" and not (spec and spec.origin):
        finders = (each for each in sys.meta_path if each is not _blocker)
        installed = next(filter(None, (each.find_spec(top, None) for each in finders)), None)
        spec = installed if installed and (installed.origin or spec is None) else spec
    if spec is None:
        raise SpecError(
            f"there is no module {top!r}{_similar(top, folders)} in {', '.join(folders)} "
            f"or among the packages of {sys.executable}"
        )
    for depth, part in enumerate(rest, 1):
        parent, inside = ".".join(parts[:depth]), list(spec.submodule_search_locations or ())
        if (spec := PathFinder.find_spec(part, inside)) is None:
            raise SpecError(f"{parent!r} has no module {part!r}{_similar(part, inside)}")
    return spec


def _similar(name: str, folders: Sequence[str]) -> str:
    return nearest(name, (module.name for module in pkgutil.iter_modules(folders)))


class _ImportBlocker(Loader):
    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.partition(".")[0] in self.packages else None

    def exec_module(self, module: ModuleType) -> None:
        raise ImportError(f"only ranks import {module.__name__}")


_blocker = _ImportBlocker()


def refuse_imports(*packages: str) -> None:
    """Keep these out of this process.

    Unpickling a rank's exception imports its class's module, which would stall the service and
    load torch into it. A refusal makes the exception arrive as its type and text instead.
    """
    _blocker.packages |= set(packages) - {__name__.partition(".")[0]}
    if _blocker not in sys.meta_path:
        sys.meta_path.insert(0, _blocker)
