"""Runs a script or module on a rank the way `python` would."""

import builtins
import io
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader

from ..protocol.errors import SpecError
from ..protocol.text import nearest
from .modules import find_module, search_first


@dataclass(frozen=True)
class Script:
    #: As it was typed.
    name: str
    args: tuple[str, ...]
    #: Absolute; None for a module.
    file: str | None
    #: What `python` would put first on `sys.path`.
    folder: str

    @classmethod
    def find(cls, name: str, args: Sequence[str], *, module: bool) -> "Script":
        """Raises `SpecError` if there is no such script."""
        if module:
            if find_module(name, [os.getcwd()]).submodule_search_locations is not None:
                find_module(f"{name}.__main__", [os.getcwd()])
            return cls(name, tuple(args), None, os.getcwd())
        file = os.path.abspath(name)
        if not os.access(file, os.R_OK):
            folder, base = os.path.split(file)
            others = set(os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else ())
            raise SpecError(f"can't read the script {name!r}{nearest(base, others - {base})}")
        folder = file if _holds_modules(file) else os.path.dirname(os.path.realpath(file))
        return cls(name, tuple(args), file, folder)

    @property
    def __name__(self) -> str:
        """What reports call this step."""
        return self.name

    def __call__(self, ctx: object) -> None:
        search_first([self.folder])
        sys.argv = [self.name, *self.args]
        if self.file is None:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        elif _holds_modules(self.file) or self.file.endswith(".pyc"):
            runpy.run_path(self.file, run_name="__main__")
        else:
            _run_source(self.file)


def _holds_modules(path: str) -> bool:
    """Whether it is a folder or a zip file, whose `__main__.py` is to be run."""
    return pkgutil.get_importer(path) is not None


def _run_source(file: str) -> None:
    # runpy would put the old __main__ back while the script's threads and atexit hooks still run.
    with io.open_code(file) as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(code, vars(main))
