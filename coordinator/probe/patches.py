"""Applies the rows of `patch_table.py`, each only if the installed torch fits it.

Nothing here imports torch: whoever patches it has done so.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .patch_table import FUNCTIONS, OPERATORS, Patch
from .torch_private import communicating_operators, never_compile

Function = Callable[..., Any]
#: Makes the replacement for a function from that function.
Wrapper = Callable[[Function], Function]

#: The dispatch key of our kernels.
_KEY = "BackendSelect"
#: By operator: our outermost kernel, and the library that it is registered in.
_kernels: dict[Any, tuple[Function, Any]] = {}


class Misfit(RuntimeError):
    """The installed torch is not as one of our patches expects."""


def wrap(path: str, wrapper: Wrapper, undo: contextlib.ExitStack) -> None:
    """Replaces the function of torch's at `path` with `wrapper(function)`, or raises `Misfit`."""
    patch, name = FUNCTIONS[path], path.rpartition(".")[2]
    owners = owners_of(path)
    if patch.required and not owners:
        raise Misfit(f"{path} does not exist")
    for owner in owners:
        function = getattr(owner, name)
        # Another tool's wrapper may call the parameters what it likes.
        if patch.by_name or str(function.__module__).startswith("torch"):
            _check(path, patch, _signatures(function))
        replace(owner, name, wrapper, undo)


def owners_of(path: str) -> list[Any]:
    """The modules or classes in which the function at `path` is defined. Mostly there is one."""
    place, _, name = path.rpartition(".")
    if place.endswith(".*"):
        members = vars(sys.modules[place.removesuffix(".*")]).values()
        found: Iterable[Any] = dict.fromkeys(each for each in members if isinstance(each, type))
    else:
        module, _, attribute = place.rpartition(".")
        found = [sys.modules.get(place) or getattr(sys.modules[module], attribute, None)]
    return [owner for owner in found if name in getattr(owner, "__dict__", ())]


def prepare() -> None:
    """Reads ahead what patching must know of torch, so that forks of this process need not."""
    operators()
    for path in FUNCTIONS:
        for owner in owners_of(path):
            _overloads(getattr(owner, path.rpartition(".")[2]).__doc__ or "")


def _signatures(function: Function) -> list[list[str]]:
    """The names of its parameters, for each of its overloads."""
    if inspect.isfunction(inspect.unwrap(function)):
        return [list(inspect.signature(function).parameters)]
    return _overloads(function.__doc__ or "")


@functools.cache
def _overloads(docstring: str) -> list[list[str]]:
    """The same for a native function, which has its signatures only in its docstring."""
    overloads = re.findall(r"(?m)^(?:\d+\. )?\w+\((.*)\) ->", docstring)
    return [re.findall(r"(?:^|, )(\w+): ", each) for each in overloads if "*args" not in each]


def _check(name: str, patch: Patch, signatures: Iterable[list[str]]) -> None:
    expected = patch.signature.split(", ")
    for parameters in signatures:
        if not _matches(expected, parameters):
            raise Misfit(f"{name} takes ({', '.join(parameters)}), not ({patch.signature})")


def _matches(expected: list[str], parameters: list[str]) -> bool:
    if not expected:
        return not parameters
    first, *rest = expected
    if first == "...":
        return any(_matches(rest, parameters[at:]) for at in range(len(parameters) + 1))
    return parameters[:1] == [first] and _matches(rest, parameters[1:])


def replace(owner: Any, name: str, wrapper: Wrapper, undo: contextlib.ExitStack) -> None:
    """As `wrap`, for a function that is not torch's. It does nothing if `owner` has none."""
    if (original := vars(owner).get(name)) is None:
        return
    replacement = functools.wraps(original)(wrapper(getattr(owner, name)))
    never_compile(replacement)
    setattr(owner, name, replacement)

    @undo.callback
    def put_back() -> None:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)


@functools.cache
def operators() -> dict[str, Any]:
    """By name, the operators that take a process group, and those that wait for one of these."""
    found = {f"c10d::{name}": each for name, each in communicating_operators().items()}
    functional = sys.modules["torch"].ops._c10d_functional
    for name in ("wait_tensor", "wait_tensors"):
        if hasattr(functional, name):
            found[f"_c10d_functional::{name}"] = getattr(functional, name).default
    return found


def functional_waits() -> list[Any]:
    """The operators that wait for functional collectives."""
    return [each for name, each in operators().items() if name.startswith("_c10d_functional")]


def require_operators() -> None:
    """Raises `Misfit` if torch lacks an operator without which a rank could seem absent."""
    for name, patch in OPERATORS.items():
        if patch.required and name not in operators():
            raise Misfit(f"the operator {name} does not exist")


def redispatcher(operator: Any) -> tuple[Function, Any]:
    """What a kernel of `intercept` goes on with, and the dispatch keys that are left for that.

    Raises `Misfit` if the operator has other arguments than the table says.
    """
    if patch := OPERATORS.get(operator.name()):
        _check(operator.name(), patch, [[each.name for each in operator._schema.arguments]])
    native = sys.modules["torch"]._C
    below = native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)
    earlier = _kernels.get(operator)
    return earlier[0] if earlier else operator._handle.redispatch_boxed, below


def intercept(operator: Any, kernel: Function, undo: contextlib.ExitStack) -> None:
    """Runs `kernel(keys, *arguments)` in place of the operator's choice of a backend.

    The dispatcher has room for one. An earlier kernel of ours is reached through `redispatcher`.
    One of another tool's would be lost, so this raises `Misfit`.
    """
    earlier, native = _kernels.get(operator), sys.modules["torch"]._C
    if not earlier and native._dispatch_has_kernel_for_dispatch_key(operator.name(), _KEY):
        raise Misfit(f"another tool has a kernel for {operator.name()} at {_KEY}")
    undo.callback(_register, operator, earlier and earlier[0])
    never_compile(kernel)
    _register(operator, kernel)


def _register(operator: Any, kernel: Function | None) -> None:
    if earlier := _kernels.pop(operator, None):
        earlier[1]._destroy()
    if kernel:
        library = sys.modules["torch"].library.Library(operator.namespace, "IMPL")
        _kernels[operator] = kernel, library
        library.impl(operator, kernel, _KEY, with_keyset=True)


def on_replaced_kernel(tell: Callable[[str], None], undo: contextlib.ExitStack) -> None:
    """Calls `tell` with the name of an operator for which another tool displaces our kernel."""

    def watching(register: Function) -> Function:
        def impl(library: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = register(library, *args, **kwargs)
            in_c10d = "c10d" in library.ns  # Importing torch's compiler registers thousands more.
            for operator, (_, ours) in list(_kernels.items()) if in_c10d else ():
                if library is not ours and ours._op_impls & library._op_impls:
                    tell(operator.name())
            return result

        return impl

    wrap("torch.library.Library.impl", watching, undo)
