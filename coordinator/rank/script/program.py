"""Runs a script or module as `__main__`, the way `python` would."""

import builtins
import importlib.util
import io
import os
import pkgutil
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import Any, NamedTuple, Self

from ...system.overrides import search_first


class Program(NamedTuple):
    """What follows `python` and its options on a command line."""

    #: As it was typed.
    name: str
    args: tuple[str, ...]
    #: Absolute; None for a module.
    file: str | None
    #: What `python` would put first on `sys.path`.
    folder: str
    #: The interpreter's own, such as `-O`.
    options: tuple[str, ...] = ("-u",)

    @classmethod
    def at(cls, name: str, args: tuple[str, ...], *, module: bool) -> Self:
        """Where `python` would look for it from the working directory."""
        if module:
            return cls(name, args, None, os.getcwd())
        file = os.path.abspath(name)
        is_plain = pkgutil.get_importer(file) is None
        return cls(name, args, file, os.path.dirname(os.path.realpath(file)) if is_plain else file)

    @property
    def words(self) -> list[str]:
        """Its command line, after the options."""
        return [*["-m"] * (self.file is None), self.name, *self.args]

    def run(self) -> None:
        search_first([self.folder])
        sys.argv = [self.name, *self.args]
        sys.orig_argv = [sys.executable, *self.options, *self.words]
        # runpy would put the old __main__ back while the script's threads and atexit hooks run.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        code, names = self._load()
        vars(main).update(names, __builtins__=builtins)
        exec(code, vars(main))

    def _load(self) -> tuple[Any, dict[str, Any]]:
        """Its code, and the names that its module starts with."""
        if self.file is None:
            spec = _runnable(self.name)
            sys.argv[0] = str(spec.origin)
        elif inside := main_in(self.file):
            spec = inside
        else:
            return _load_file(self.file)
        loader: Any = spec.loader
        names = {"__file__": spec.origin, "__cached__": spec.cached, "__package__": spec.parent}
        return loader.get_code(spec.name), {**names, "__loader__": loader, "__spec__": spec}


def _runnable(module: str) -> ModuleSpec:
    if (spec := importlib.util.find_spec(module)) is None:
        raise ModuleNotFoundError(f"No module named {module!r}")
    return spec if spec.submodule_search_locations is None else _runnable(f"{module}.__main__")


def main_in(path: str) -> ModuleSpec | None:
    """The `__main__.py` of a folder or a zip file."""
    finder = pkgutil.get_importer(path)
    return finder.find_spec("__main__") if finder else None


def _load_file(file: str) -> tuple[Any, dict[str, Any]]:
    names = {"__file__": file, "__cached__": None}
    if file.endswith(".pyc"):
        compiled = SourcelessFileLoader("__main__", file)
        return compiled.get_code("__main__"), {**names, "__loader__": compiled}
    with io.open_code(file) as source:  # The loader's own way would leave a __pycache__.
        code = compile(source.read(), file, "exec", dont_inherit=True)
    return code, {**names, "__loader__": SourceFileLoader("__main__", file)}
