"""Whose a piece of code is, which says how far it can be trusted not to communicate."""

import enum
import sys
from collections.abc import Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

from ...diagnosis import stacks
from ...diagnosis.operations import Frame

#: The starts of the names of torch's modules that may communicate, and of ours. Autograd runs DDP's
#: hooks, a batch norm may be a synchronised one, and compiled code may hold any operator.
_COMMUNICATING = (
    *("torch.distributed", "torch._C._distributed", "torch.nn.parallel", "torch.futures"),
    *("torch.autograd", "torch.func", "torch.nn.modules.batchnorm", "torch.utils.data.datapipes"),
    *(
        "torch._ops",
        "torch.jit",
        "torch.fx",
        "torch._dynamo",
        "torch._inductor",
        "torch.cuda.graphs",
    ),
    *("coordinator.allreduce", "coordinator.probe", "coordinator.rank.peers"),
    # These do not, but a thread that may be saving a checkpoint must not have its job ended either.
    *("torch.serialization", "safetensors"),
)
_ONLY_COMPILES = "torch._inductor.compile_worker"


class Author(enum.Enum):
    PYTHON = enum.auto()
    TORCH = enum.auto()
    #: An installed package's module that knows nothing of torch.
    LIBRARY = enum.auto()
    #: The user, or an installed package's module that works with torch.
    APPLICATION = enum.auto()


def communicates(module: object) -> bool:
    """Whether that is the name of a module in which torch, or this package, may communicate."""
    return str(module).startswith(_COMMUNICATING) and not str(module).startswith(_ONLY_COMPILES)


def attributes_of(value: object) -> dict[str, Any] | None:
    """Its `__dict__`, without running any of its code."""
    try:
        scope = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return scope if type(scope) is dict else None


@lru_cache(4096)
def _author_of_file(file: str) -> Author:
    frame = Frame(file, 0, "")
    if stacks.is_torch(frame):
        return Author.TORCH
    if stacks.is_standard(frame):
        return Author.PYTHON
    is_users = stacks.is_users(frame) and not stacks.is_ours(frame)
    return Author.APPLICATION if is_users else Author.LIBRARY


def author_of(scope: Mapping[str, Any], file: str = "") -> Author:
    """For the module with these globals, or for its code from `file` if that is a real one."""
    path = file if file and file[0] != "<" else scope.get("__file__")
    package = str(scope.get("__name__")).partition(".")[0]
    if type(path) is not str:
        is_pythons = package in sys.stdlib_module_names or package.startswith("namedtuple_")
        return (
            Author.PYTHON
            if is_pythons
            else Author.TORCH
            if package == "torch"
            else Author.APPLICATION
        )
    author = _author_of_file(path)
    uses_torch = package != "coordinator" and ("torch" in scope or "dist" in scope)
    return Author.APPLICATION if author is Author.LIBRARY and uses_torch else author


def author_of_class(kind: type) -> Author:
    """Its methods tell best, since a class that came by value has no module here."""
    methods = (each for each in list(vars(kind).values()) if type(each) is FunctionType)
    module = str(kind.__module__)
    if module.partition(".")[0] == "torch":
        return Author.TORCH
    if any(author_of(f.__globals__, f.__code__.co_filename) is Author.APPLICATION for f in methods):
        return Author.APPLICATION
    return author_of(attributes_of(sys.modules.get(module)) or {"__name__": module})
