"""The part of a test marked `ranks` that runs in pytest's process."""

import asyncio
import dataclasses
import inspect
import itertools
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..control.api.start import start_blocking
from ..model.errors import CallError, FailureKind, GroupError, SpecError
from ..model.spec import GroupSpec, Timeouts, check_seconds
from ..model.status import Event
from ..protocol.messages import Payload
from ..wire.serialization import serialize
from .by_value import pickling_by_value
from .rank_body import SKIPPED, XFAILED, RankBody

_PACKAGE = Path(__file__).parent.parent
_ASYNCIO = Path(asyncio.__file__).parent
#: A copy of one would hear nothing, and so pass a test that expects silence.
_RECORDERS = (pytest.CaptureFixture, pytest.LogCaptureFixture, pytest.WarningsRecorder)
_USAGE = (
    "@pytest.mark.ranks takes a number of ranks or a GroupSpec, timeout=, and GroupSpec's fields"
)


class RanksTest:
    """Runs one test on a fresh group, and turns the group's end into the test's outcome."""

    def __init__(self, item: pytest.Item, mark: pytest.Mark) -> None:
        __tracebackhide__ = True
        if not isinstance(item, pytest.Function) or _is_unittest(item):
            pytest.fail("@pytest.mark.ranks needs a pytest function or method", pytrace=False)
        try:
            self._spec, self._timeout = _read_mark(mark, item.config)
        except (SpecError, TypeError) as error:
            raise pytest.fail.Exception(f"{error}\n{_USAGE}", pytrace=False) from None
        self._item = item
        self._function = _without_marks(item.obj)
        self._notices: list[str] = []
        #: What to show in place of pytest's traceback, which would be of this process.
        self.report: str | None = None

    def run(self, /, **arguments: Any) -> None:
        __tracebackhide__ = True
        body = RankBody(self._item.originalname, self._pickle(arguments))
        launcher: Any = self._item.funcargs["coordinator_launcher"]
        try:
            with start_blocking(self._spec, launcher=launcher, on_event=self._hear) as group:
                group.options(timeout=self._timeout).call(body)
        except GroupError as error:
            if error.kind in (FailureKind.DEADLOCK, FailureKind.TIMEOUT):
                self._apply_outcomes()  # The others waited for a rank that had skipped.
            self.report = _describe(error)
            # The rank's own exception, so that xfail(raises=...) means what it says.
            own = error.kind is FailureKind.EXCEPTION and isinstance(error.__cause__, Exception)
            failure = error.__cause__ if own and error.__cause__ else error
        except CallError as error:
            self.report = f"The ranks could not run the test: {error}"
            failure = error
        else:
            self._apply_outcomes()
            return
        raise failure

    def _hear(self, event: Event) -> None:
        if event.kind == "notice":
            self._notices.append(event.message)

    def _apply_outcomes(self) -> None:
        __tracebackhide__ = True
        for notice in self._notices:
            if notice.startswith(XFAILED):
                pytest.xfail(notice.removeprefix(XFAILED))
        for notice in self._notices:
            if notice.startswith(SKIPPED):
                pytest.skip(notice.removeprefix(SKIPPED))

    def _pickle(self, arguments: dict[str, Any]) -> Payload:
        __tracebackhide__ = True
        for name, value in arguments.items():
            if isinstance(value, _RECORDERS):
                pytest.fail(f"{name} watches pytest's process, not the ranks", pytrace=False)
        with pickling_by_value(self._item):
            try:
                return serialize((self._function, arguments))
            except Exception as error:
                parts = _parts(self._function, arguments)
                what = next((name for name, part in parts if not _can_pickle(part)), "the test")
                message = f"{what} can't be pickled, so it can't be sent to the ranks: {error}"
        pytest.fail(message, pytrace=False)


def _parts(function: Any, arguments: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """What travels with a test, each under the name that its author knows."""
    yield from ((f"the argument {name!r}", value) for name, value in arguments.items())
    if inspect.ismethod(function):
        instance, function = function.__self__, function.__func__
        for name, value in getattr(instance, "__dict__", {}).items():
            yield f"self.{name}", value
    else:
        instance = None
    if inspect.isfunction(inner := inspect.unwrap(function)):
        for name, value in inspect.getclosurevars(inner).globals.items():
            yield f"the global {name!r}", value
    for owner in type(instance).__mro__ if instance is not None else ():
        for name, value in vars(owner).items():
            if not name.startswith("__"):
                yield f"{owner.__name__}.{name}, which travels with its class,", value


def _is_unittest(item: pytest.Function) -> bool:
    """pytest leaves the call to unittest, so the body would run here, once."""
    return any(base.__module__ == "unittest.case" for base in type(item.instance).__mro__)


def _read_mark(mark: pytest.Mark, config: pytest.Config) -> tuple[GroupSpec, float]:
    fields = dict(mark.kwargs)
    timeout = fields.pop("timeout", None)
    if len(mark.args) == 1 and isinstance(mark.args[0], GroupSpec):
        spec = dataclasses.replace(mark.args[0], **fields)
    elif mark.args or fields:
        spec = GroupSpec(*mark.args, **fields)
    else:
        raise SpecError("the mark does not say how many ranks")
    if timeout is None:
        chosen = spec.timeouts.call != Timeouts().call
        timeout = spec.timeouts.call if chosen else _default_timeout(config)
    check_seconds("timeout", timeout)
    return spec, timeout


def _default_timeout(config: pytest.Config) -> float:
    try:
        return float(config.getini("coordinator_timeout"))
    except (ValueError, TypeError, pytest.UsageError) as error:
        raise SpecError(f"coordinator_timeout must be a number of seconds: {error}") from None


def _without_marks(function: Any) -> Callable[..., Any]:
    """A copy to pickle. Marks hold every case's parameters, and one of those may not pickle."""
    if inspect.ismethod(function):
        return types.MethodType(_without_marks(function.__func__), function.__self__)
    if not inspect.isfunction(function):
        return function  # type: ignore[no-any-return]
    parts = (function.__name__, function.__defaults__, function.__closure__)
    copy = types.FunctionType(function.__code__, function.__globals__, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _can_pickle(value: object) -> bool:
    try:
        serialize(value)
    except Exception:
        return False
    return True


def _describe(error: GroupError) -> str:
    """The group's report, then the rank's traceback from the test's own frame on."""
    if error.kind is FailureKind.TIMEOUT and error.phase == "call":
        return f"{error}\n  hint: Here that limit is the mark's timeout=, or coordinator_timeout."
    if error.__cause__ is None:
        return str(error)
    trace = traceback.TracebackException.from_exception(error.__cause__)
    theirs = [f for f in trace.stack if not Path(f.filename).is_relative_to(_PACKAGE)]
    trace.stack[:] = itertools.dropwhile(lambda f: Path(f.filename).parent == _ASYNCIO, theirs)
    return f"{error}\n\n{''.join(trace.format()).rstrip()}"
