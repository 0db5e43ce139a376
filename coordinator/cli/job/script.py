"""Runs a script or module on a rank the way `python` would."""

import builtins
import importlib.util
import io
import os
import pkgutil
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import Any

from ...model.errors import SpecError
from ...model.text import nearest
from ...rank.context import RankContext
from ...service.modules import find_module, search_first


@dataclass(frozen=True)
class Script:
    #: As it was typed.
    name: str
    args: tuple[str, ...]
    #: Absolute; None for a module.
    file: str | None
    #: What `python` would put first on `sys.path`.
    folder: str
    #: torchrun's name for the job, which a restart does not change.
    run_id: str

    @classmethod
    def find(cls, name: str, args: Sequence[str], *, module: bool, run_id: str | None) -> "Script":
        """Raises `SpecError` if there is no such script."""
        run_id = run_id or os.urandom(8).hex()
        if module:
            if find_module(name, [os.getcwd()]).submodule_search_locations is not None:
                find_module(f"{name}.__main__", [os.getcwd()])
            return cls(name, tuple(args), None, os.getcwd(), run_id)
        file = os.path.abspath(name)
        if not os.access(file, os.R_OK):
            folder, base = os.path.split(file)
            others = set(os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else ())
            raise SpecError(f"can't read the script {name!r}{nearest(base, others - {base})}")
        if pkgutil.get_importer(file) is None:
            return cls(name, tuple(args), file, os.path.dirname(os.path.realpath(file)), run_id)
        if _main_in(file) is None:
            raise SpecError(f"{name!r} is a folder or an archive, and has no __main__.py")
        return cls(name, tuple(args), file, file, run_id)

    @property
    def __name__(self) -> str:
        """What reports call this step."""
        return self.name

    def __call__(self, ctx: RankContext) -> None:
        if ctx.device.type == "cuda" and ctx.device.index != ctx.local_rank:
            # It shares a GPU, and scripts take this variable for their GPU's index.
            os.environ["LOCAL_RANK"] = str(ctx.device.index)
        search_first([self.folder])
        sys.argv = [self.name, *self.args]
        os.environ["TORCHELASTIC_RUN_ID"] = self.run_id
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
        elif inside := _main_in(self.file):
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


def _main_in(path: str) -> ModuleSpec | None:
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
