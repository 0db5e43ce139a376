"""The part of a test marked `ranks` that runs in pytest's process."""

import dataclasses
import inspect
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from ..control.start import begin_blocking, prepare
from ..protocol.errors import CallError, FailureKind, GroupError, SpecError
from ..protocol.messages import Sealed
from ..protocol.spec import GroupSpec, Timeouts, check_seconds
from ..protocol.status import Event
from ..wire.payload import seal
from .body import SKIPPED, XFAILED, Body
from .shipping import shipping

_PACKAGE = Path(__file__).parent.parent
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
        body = Body(self._item.originalname, self._pickle(arguments))
        launcher: Any = self._item.funcargs["coordinator_launcher"]
        try:
            with begin_blocking(
                prepare(self._spec, launcher=launcher, on_event=self._hear)
            ) as group:
                group.options(timeout=self._timeout).call(body)
        except GroupError as error:
            if error.kind in (FailureKind.DEADLOCK, FailureKind.TIMEOUT):
                self._obey_ranks()  # The others waited for a rank that had skipped.
            self.report = _describe(error)
            # The rank's own exception, so that xfail(raises=...) means what it says.
            own = error.kind is FailureKind.EXCEPTION and isinstance(error.__cause__, Exception)
            failure = error.__cause__ if own and error.__cause__ else error
        except CallError as error:
            self.report = f"The ranks could not run the test: {error}"
            failure = error
        else:
            self._obey_ranks()
            return
        raise failure

    def _hear(self, event: Event) -> None:
        if event.kind == "notice":
            self._notices.append(event.message)

    def _obey_ranks(self) -> None:
        __tracebackhide__ = True
        for notice in self._notices:
            if notice.startswith(XFAILED):
                pytest.xfail(notice.removeprefix(XFAILED))
        for notice in self._notices:
            if notice.startswith(SKIPPED):
                pytest.skip(notice.removeprefix(SKIPPED))

    def _pickle(self, arguments: dict[str, Any]) -> Sealed:
        __tracebackhide__ = True
        with shipping(self._item):
            try:
                return seal((self._function, arguments))
            except Exception as error:
                names = [name for name, value in arguments.items() if not _can_pickle(value)]
                what = f"the argument {names[0]!r}" if names else "a global that the test uses"
                message = f"{what} can't be pickled, so it can't be sent to the ranks: {error}"
        pytest.fail(message, pytrace=False)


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
    text = config.getini("coordinator_timeout")
    try:
        return float(text)
    except ValueError:
        raise SpecError(f"coordinator_timeout must be a number of seconds, not {text!r}") from None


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
        seal(value)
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
    trace.stack[:] = [f for f in trace.stack if not Path(f.filename).is_relative_to(_PACKAGE)]
    return f"{error}\n\n{''.join(trace.format()).rstrip()}"
