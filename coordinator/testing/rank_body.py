"""The part of a test marked `ranks` that runs on each rank."""

import contextlib
import contextvars
import unittest
from collections.abc import Iterator
from typing import Any, NoReturn

import pytest

from ..protocol.messages import Payload
from ..rank.context import RankContext
from ..wire.serialization import deserialize

SKIPPED = "pytest skipped: "
XFAILED = "pytest xfailed: "
_CTX: "contextvars.ContextVar[RankContext]" = contextvars.ContextVar("ctx")


class ContextPlaceholder:
    """What the `ctx` fixture gives in pytest's own process, which is not a rank.

    On a rank it unpickles as that rank's context, also from inside another fixture's value.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_context, ()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ctx.{name} is not available here: fixtures run in pytest's process, "
            "and only the test's body runs on the ranks"
        )

    def __repr__(self) -> str:
        return "<each rank's RankContext>"


def _own_context() -> RankContext:
    return _CTX.get()


class RankBody:
    """A call's target, named after the test so that reports name it."""

    def __init__(self, name: str, payload: Payload) -> None:
        self.__name__ = self.__qualname__ = name
        self._payload = payload

    def __call__(self, ctx: RankContext) -> Any:
        _CTX.set(ctx)
        with _outcomes(ctx):
            function, arguments = deserialize(self._payload)
            result = function(**arguments)
            if hasattr(result, "__await__"):
                return _finish(ctx, result)
            if result is not None:
                # A generator, above all, would pass without having run.
                raise TypeError(f"a test should return None, not a {type(result).__name__}")
        return None


async def _finish(ctx: RankContext, pending: Any) -> None:
    with _outcomes(ctx):
        await pending


@contextlib.contextmanager
def _outcomes(ctx: RankContext) -> Iterator[None]:
    # A skip is not raised: that would abort the group, and could hide another rank's failure.
    try:
        yield
    except (pytest.skip.Exception, unittest.SkipTest) as outcome:
        ctx._notice(f"{SKIPPED}{outcome}")
    except pytest.xfail.Exception as outcome:
        ctx._notice(f"{XFAILED}{outcome.msg}")
    except pytest.fail.Exception as outcome:
        raise AssertionError(outcome.msg).with_traceback(outcome.__traceback__) from None
