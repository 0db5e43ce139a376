"""Runs a worker's method on a rank, for a caller that speaks JSON.

Results are encoded here, so that a tensor never has to be rebuilt in the service's process.
"""

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any, NamedTuple

import pydantic_core

from ..model.text import nearest, shorten
from ..rank.context import RankContext
from ..system.overrides import no_collection

#: The key in `ctx.state` of the `recover` types that are not built in.
RECOVER = "coordinator.recover"
#: And of the names of the methods that are served.
SERVED = "coordinator.served"
_SHAPE = '{"args": [...], "kwargs": {...}}'


class Rejected(Exception):
    """Carries one of the worker's own `recover` types, which the service can't import."""


class Unencodable(NamedTuple):
    """In place of a result that JSON can't hold."""

    reason: str


def parse_arguments(body: bytes) -> tuple[list[Any], dict[str, Any]]:
    """Raises `ValueError`."""
    try:
        with no_collection():  # Or a body of many small lists takes three times as long.
            data = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"the body must be an object: {_SHAPE}")
    args, kwargs = data.pop("args", []), data.pop("kwargs", {})
    if data:
        key = shorten(next(iter(data)), 60)
        hint = nearest(key, ("args", "kwargs"))
        raise ValueError(f"unknown key {key!r}{hint}; the body must be {_SHAPE}")
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise ValueError(f"args must be a list and kwargs an object: {_SHAPE}")
    return args, kwargs


class JsonMethod:
    """A target that runs one method, under that method's name in reports."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, ctx: RankContext, body: bytes) -> Any:
        args, kwargs = parse_arguments(body)
        with _rejecting(ctx):
            result = self._method(ctx)(*args, **kwargs)
            if inspect.isawaitable(result):
                return self._awaited(ctx, result)
            # Encoding a generator here would run the worker's code where its errors are ours.
            return _encode(list(result) if isinstance(result, Iterator) else result)

    def _method(self, ctx: RankContext) -> Any:
        if self.__name__ not in ctx.state[SERVED]:  # It was admitted just before a reload.
            raise Rejected(f"the worker no longer serves {self.__name__!r}")
        return getattr(ctx.worker, self.__name__)

    async def _awaited(self, ctx: RankContext, result: Awaitable[Any]) -> bytes | Unencodable:
        with _rejecting(ctx):
            return _encode(await result)


class JsonGenerator(JsonMethod):
    """The same as a generator. A method that returns no iterator yields its result once."""

    def __call__(self, ctx: RankContext, body: bytes) -> Any:
        args, kwargs = parse_arguments(body)
        with _rejecting(ctx):
            result = self._method(ctx)(*args, **kwargs)
        if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
            return self._async_items(ctx, result)
        return self._items(ctx, result)

    def _items(self, ctx: RankContext, result: Any) -> Iterator[bytes | Unencodable]:
        with _rejecting(ctx), contextlib.ExitStack() as ending:
            if inspect.isgenerator(result):
                ending.callback(result.close)
            yield from map(_encode, result if isinstance(result, Iterator) else [result])

    async def _async_items(
        self, ctx: RankContext, result: Any
    ) -> AsyncIterator[bytes | Unencodable]:
        with _rejecting(ctx):
            result = await result if inspect.isawaitable(result) else result
            async with contextlib.AsyncExitStack() as ending:
                if inspect.isasyncgen(result):
                    ending.push_async_callback(result.aclose)
                if isinstance(result, AsyncIterator):
                    async for item in result:
                        yield _encode(item)
                else:
                    for item in self._items(ctx, result):
                        yield item


@contextlib.contextmanager
def _rejecting(ctx: RankContext) -> Iterator[None]:
    try:
        yield
    except ctx.state.get(RECOVER, ()) as error:
        raise Rejected(f"{type(error).__name__}: {error}") from error


def _encode(value: object) -> bytes | Unencodable:
    try:
        return pydantic_core.to_json(
            value, bytes_mode="base64", inf_nan_mode="strings", fallback=_as_list
        )
    except Exception as error:
        return Unencodable(str(error))


def _as_list(value: Any) -> Any:
    """Tensors, arrays and their scalars."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no form for {type(value).__name__}")
    return value.tolist()
