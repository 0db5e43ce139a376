"""The service's side on a rank: builds the configured worker, and lists its methods."""

import builtins
import functools
import importlib
import inspect
import os
import re
import signal
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.errors import SpecError, Unanimous
from ..model.spec import Phase
from ..model.text import nearest
from ..rank.context import RankContext
from ..system.overrides import search_first
from .targets import RECOVER, SERVED, Rejected

_SCALARS: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
}
_OPTIONAL = re.compile(r"^(typing\.)?Optional\[|\]$|^None ?\| ?| ?\| ?None$")
_METHOD_KINDS = (classmethod, functools.partialmethod, functools.singledispatchmethod)


class Misconfigured(SpecError):
    """A mistake in the configuration that only a rank could find. A restart won't cure it."""


class Method(NamedTuple):
    #: Without annotations or default values; None where Python can't tell.
    signature: inspect.Signature | None
    generator: bool

    def usage(self, name: str) -> str:
        """Such as `generate(prompt, limit=...)`."""
        return f"{name}{self.signature}".replace("=Ellipsis", "=...")


def outlast_sigterm(ctx: RankContext) -> None:
    """Leave SIGTERM to the service, which drains first; systemd sends it to every process.

    Not SIG_IGN, which the worker's own children would inherit, so that it couldn't end them.
    """

    def stay(number: int, frame: object) -> None:
        pass

    def reset() -> None:
        if signal.getsignal(signal.SIGTERM) is stay:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, stay)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=reset)


PHASES = (Phase("signals", outlast_sigterm, after="launch"),)


@dataclass(frozen=True)
class WorkerFactory:
    """The `worker` that the group is started with."""

    reference: str
    arguments: Mapping[str, Any]
    folders: tuple[str, ...]
    recover: tuple[str, ...]
    #: The methods to serve; None for all public ones.
    methods: tuple[str, ...] | None
    #: Whether any error that all ranks raise before they communicate is recovered too.
    unanimous: bool = False

    def __call__(self, ctx: RankContext) -> Any:
        search_first(self.folders)
        ctx.state[RECOVER] = tuple(_exception(name) for name in self.recover if ":" in name)
        factory = _resolve(self.reference)
        try:
            signature = inspect.signature(factory)
            signature.bind(ctx, **self.arguments)
        except TypeError as error:
            raise Misconfigured(
                f"{self.reference} can't be called with ctx and [worker_args]: {error}"
            ) from None
        worker = factory(ctx, **unquote(self.arguments, signature))
        return (self._checked_later if inspect.isawaitable(worker) else self._checked)(ctx, worker)

    @property
    def package(self) -> str:
        return re.split("[.:]", self.reference)[0]

    def recoverable(self) -> tuple[type[Exception], ...]:
        listed = (getattr(builtins, name) for name in self.recover if ":" not in name)
        return (Rejected, *listed, *[Unanimous] * self.unanimous)

    def _checked(self, ctx: RankContext, worker: object) -> object:
        public = _public_methods(worker)
        for name in self.methods or ():
            if name not in public:
                raise Misconfigured(
                    f"http.methods: the worker has no public method {name!r}{nearest(name, public)}"
                )
        ctx.state[SERVED] = public if self.methods is None else self.methods
        return worker

    async def _checked_later(self, ctx: RankContext, worker: Awaitable[object]) -> object:
        return self._checked(ctx, await worker)


def list_methods(ctx: RankContext) -> dict[str, Method]:
    return {name: _describe(getattr(ctx.worker, name)) for name in ctx.state[SERVED]}


def unquote(arguments: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """Turn `"4"` into 4 where the parameter's annotation, or else its default, says to."""
    plain = dict(arguments)
    for name, parameter in signature.parameters.items():
        wanted = parameter.annotation
        wanted = type(parameter.default) if wanted is parameter.empty else wanted
        # By name, since annotations may be strings that can't be evaluated.
        kind = wanted.__name__ if isinstance(wanted, type) else _OPTIONAL.sub("", str(wanted))
        if isinstance(text := plain.get(name), str) and kind in _SCALARS:
            try:
                plain[name] = _SCALARS[kind](text.strip().lower())
            except (KeyError, ValueError):
                if parameter.annotation is not parameter.empty:
                    problem = f"worker_args.{name} must be {kind}, not {text!r}"
                    raise Misconfigured(problem) from None
    return plain


def _resolve(reference: str) -> Any:
    module, _, names = reference.partition(":")
    try:
        found = importlib.import_module(module)
    except SyntaxError as error:
        raise Misconfigured(f"{module} can't be imported: {error}") from error
    for name in names.split("."):
        if not hasattr(found, name):
            raise Misconfigured(f"{reference} does not exist{nearest(name, dir(found))}")
        found = getattr(found, name)
    return found


def _exception(reference: str) -> type[Exception]:
    found = _resolve(reference)
    if not (isinstance(found, type) and issubclass(found, Exception)):
        raise Misconfigured(f"http.recover: {reference} is not an exception class")
    return found


def _public_methods(worker: object) -> list[str]:
    def is_method(name: str) -> bool:
        found = inspect.getattr_static(type(worker), name, None)  # Runs no property.
        binds = callable(found) and hasattr(type(found), "__get__")
        return binds or isinstance(found, _METHOD_KINDS)

    names = [name for name in dir(type(worker)) if not name.startswith("_") and name != "close"]
    return list(filter(is_method, names))


def _describe(method: Any) -> Method:
    generator = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    try:
        parameters = inspect.signature(method, follow_wrapped=False).parameters.values()
    except ValueError:
        return Method(None, generator)
    bare = [
        inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else ...)
        for p in parameters
    ]
    return Method(inspect.Signature(bare), generator)
