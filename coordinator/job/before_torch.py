"""Reads what a script does before it imports torch, to tell whether a fork may run it.

A fork has imported torch already, so a variable that the script sets first would come too late.
Trying it out would run its side effects twice. So this reads its source, and that of the modules
which it imports first. A doubt costs only a slower start, and is settled that way.
"""

import ast
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from ..diagnosis import stacks
from ..diagnosis.operations import Frame
from ..model.errors import SpecError
from ..rank.script.program import Program, main_in
from ..service.modules import find_module

#: Neither torch nor NumPy reads these while it is imported.
_READ_LATER = ("HF_", "TOKENIZERS_", "TRANSFORMERS_", "WANDB_", "MASTER_", "NCCL_")
_CHANGES = ("update", "setdefault", "pop", "popitem", "clear", "__setitem__", "__delitem__")
#: Functions that change what an import of torch does, or that run code which can't be read here.
_DOUBTFUL = (
    *("putenv", "unsetenv", "sched_setaffinity", "setdlopenflags", "CDLL", "LoadLibrary"),
    *("exec", "import_module", "__import__", "run_path", "run_module"),
)
#: An installed package is read to this depth, counted in imports of its own modules.
_DEPTH = 2
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class _Doubt(Exception):
    """Says where the script may prepare the process for torch."""


class _Module(NamedTuple):
    file: str
    package: str
    is_main: bool
    #: 0 for the user's own code. For an installed package's, the imports that led into it.
    depth: int


def prepares_for_torch(program: Program, preload: Sequence[str]) -> str | None:
    """Where it may change the process before it has imported torch and `preload`, if anywhere."""
    try:
        _SourceReader(program.folder, preload).read_program(program)
    except _Doubt as doubt:
        return str(doubt)
    return None


class _SourceReader:
    def __init__(self, folder: str, preload: Sequence[str]) -> None:
        self._folders = [folder]
        #: The packages that a fork has, and that the script is not yet sure to have imported.
        self._awaited = {"torch", *(name.partition(".")[0] for name in preload)}
        self._harmless = () if preload else _READ_LATER
        self._read: set[str] = set()
        self._path_has_changed = False

    def read_program(self, program: Program) -> None:
        if program.file is None:
            spec = find_module(program.name, self._folders)
            is_package = spec.submodule_search_locations is not None
            name = f"{program.name}.__main__" if is_package else program.name
            package = name.rpartition(".")[0]
            self._import(package, 0, sure=True)
            spec = find_module(name, self._folders)
        else:
            package, spec = "", main_in(program.file) or ModuleSpec("", None, origin=program.file)
        if self._awaited and not self._read_module(spec, package, 0, sure=True, is_main=True):
            raise _Doubt(f"the source of {program.name} can't be read")

    def _read_module(
        self, spec: ModuleSpec, package: str, depth: int, *, sure: bool, is_main: bool = False
    ) -> bool:
        """With `sure`, the script imports it whatever happens. Returns whether it has source."""
        file, loader = str(spec.origin), spec.loader
        try:
            read: Any = getattr(loader, "get_data", lambda file: Path(file).read_bytes())
            if not (is_main or file.endswith(".py")) or (is_main and not _is_regular(file, loader)):
                return False
            source = read(file)
            if depth == _DEPTH and not any(word in source for word in self._telling_words()):
                return True
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return False
        self._read_block(tree.body, _Module(file, package, is_main, depth), {}, sure=sure)
        return True

    def _telling_words(self) -> list[bytes]:
        """A module without any needs no parsing, unless its imports are followed."""
        return [word.encode() for word in ("environ", "putenv", "load_dotenv", *self._awaited)]

    def _read_block(
        self, block: Iterable[ast.stmt], module: _Module, names: dict[str, Any], *, sure: bool
    ) -> None:
        """`names` has the module's functions that are still unread, and what it has imported."""
        for statement in block:
            if not self._awaited:
                return
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._read_import(statement, module, names, sure=sure)
                case ast.If() if (taken := _branch_taken(statement, module)) is not None:
                    self._read_block(taken, module, names, sure=sure)
                case ast.Try() if _imports_only_torch(statement.body):
                    self._read_block(statement.body, module, names, sure=sure)
                case _:
                    self._read_code(statement, module, names)

    def _read_code(self, node: ast.AST, module: _Module, names: dict[str, Any]) -> None:
        """Code that may or may not run. Of an installed package's functions, only those it uses."""
        if module.depth and isinstance(node, _Definition):
            names[node.name] = node
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._read_import(node, module, names, sure=False)
        elif self._prepares(node, module, names):
            raise _Doubt(f"{module.file}, line {getattr(node, 'lineno', 1)}")
        elif isinstance(node, ast.Name) and isinstance(names.get(node.id), _Definition):
            for statement in names.pop(node.id).body:
                self._read_code(statement, module, names)
        self._path_has_changed |= _is_named(node, "path") and _is_named(_owner(node), "sys")
        for child in ast.iter_child_nodes(node):
            self._read_code(child, module, names)

    def _prepares(self, node: ast.AST, module: _Module, names: dict[str, Any]) -> bool:
        match node:
            case ast.Subscript(value=owner, slice=key, ctx=ast.Store() | ast.Del()):
                return _is_environ(owner) and not self._is_harmless(key)
            case ast.AugAssign(target=target):
                return _is_environ(target)
            case ast.Assign(value=value) if _is_environ(value):  # Under another name, then.
                return True
            case ast.Compare(left=ast.Constant(value="torch"), comparators=[modules]):
                return _is_named(modules, "modules") and not module.depth > 1
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if _is_environ(owner):
                return method in _CHANGES and not any(map(self._is_harmless, node.args[:1]))
            case ast.Call(func=function) if not module.depth:
                # What the user calls in an installed package is not read, as with `load_dotenv()`.
                is_unread = names.get(_root_name(function)) is _INSTALLED
                return is_unread or _is_named(function, *_DOUBTFUL)
            case ast.Call(func=function):
                return _is_named(function, "putenv", "load_dotenv")
        return False

    def _is_harmless(self, key: ast.expr) -> bool:
        return isinstance(key, ast.Constant) and str(key.value).startswith(self._harmless)

    def _read_import(
        self,
        statement: ast.Import | ast.ImportFrom,
        module: _Module,
        names: dict[str, Any],
        *,
        sure: bool,
    ) -> None:
        for alias, name in _imported(statement, module.package):
            top = name.partition(".")[0]
            if top == "os" and alias.name == "environ" and alias.asname:
                raise _Doubt(f"{module.file}, line {statement.lineno}")
            if module.depth and top not in (module.package.partition(".")[0], *self._awaited):
                continue
            if self._import(name, module.depth, sure=sure):
                names[(alias.asname or alias.name).partition(".")[0]] = _INSTALLED

    def _import(self, name: str, depth: int, *, sure: bool) -> bool:
        """Reads what `import name` runs. Returns whether that is an installed package."""
        parts = name.split(".")
        if parts[0] in self._awaited and sure:
            self._awaited.discard(parts[0])
            return False
        if not name or parts[0] in ("torch", "numpy", "coordinator", *sys.stdlib_module_names):
            return False
        is_installed = False
        for length, spec in enumerate(self._find(parts), 1):
            own = ".".join(parts[:length])
            is_installed = bool(depth) or not stacks.is_users(Frame(str(spec.origin), 0, ""))
            if self._awaited and own not in self._read and depth < _DEPTH:
                self._read.add(own)
                package = own.rpartition(".")[0] if spec.submodule_search_locations is None else own
                self._read_module(spec, package, depth + is_installed, sure=sure)
        return is_installed

    def _find(self, parts: Sequence[str]) -> Iterator[ModuleSpec]:
        """The package and each module on the way down, as far as these are modules."""
        try:
            spec: ModuleSpec | None = find_module(parts[0], self._folders)
        except SpecError:
            if self._path_has_changed:
                raise _Doubt(f"{parts[0]} is found only once sys.path has changed") from None
            return
        for part in (*parts[1:], ""):
            if spec is None:
                return
            yield spec
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))


#: Stands for a name that was imported from an installed package.
_INSTALLED = object()


def _is_regular(file: str, loader: object) -> bool:
    """Reading a pipe would use it up."""
    return loader is not None or Path(file).is_file()


def _imported(
    statement: ast.Import | ast.ImportFrom, package: str
) -> Iterator[tuple[ast.alias, str]]:
    """Each name, with its whole path. After `from`, the last part of that need not be a module."""
    base = ""
    if isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        try:
            base = f"{importlib.util.resolve_name(relative, package)}."
        except ImportError:  # It will fail, or is meant for a module that is not run as a script.
            return
    for alias in statement.names:
        yield alias, base + alias.name


def _branch_taken(choice: ast.If, module: _Module) -> list[ast.stmt] | None:
    match choice.test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return choice.body if module.is_main else choice.orelse
        case test if _is_named(test, "TYPE_CHECKING"):
            return choice.orelse
    return None


def _imports_only_torch(block: Iterable[ast.stmt]) -> bool:
    """In a `try`, that is what can't fail."""
    return all(
        isinstance(each, ast.Import | ast.ImportFrom)
        and all(name.partition(".")[0] == "torch" for _, name in _imported(each, ""))
        for each in block
    )


def _owner(node: ast.AST) -> ast.AST | None:
    return node.value if isinstance(node, ast.Attribute) else None


def _is_named(node: ast.AST | None, *names: str) -> bool:
    return getattr(node, "attr", getattr(node, "id", None)) in names


def _is_environ(node: ast.AST) -> bool:
    return _is_named(node, "environ", "environb")


def _root_name(node: ast.AST) -> str:
    """`a`, for `a.b.c`."""
    while owner := _owner(node):
        node = owner
    return getattr(node, "id", "")
