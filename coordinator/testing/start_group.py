"""What the `start_group` fixture gives: starts groups for one test, and answers for their end."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict, Unpack

import pytest

from ..control.api.group import BlockingGroup
from ..control.api.start import Starting, begin_blocking
from ..control.engine.loop import CoordinatorLoop
from ..launchers.base import Launcher
from ..model.spec import GroupSpec, Phase
from ..model.status import Event
from .faults import Fault
from .injection import Injection


class _StartOptions(TypedDict, total=False):
    """The keywords of `coordinator.start`."""

    worker: Callable[..., object] | None
    phases: Iterable[Phase]
    launcher: Launcher | None
    on_event: Callable[[Event], object] | None
    owner: int | None


class StartGroup:
    """The `start_group` fixture: `coordinator.start` on the session's launcher, with `faults`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._coordinators: list[CoordinatorLoop] = []
        self._injections: list[Injection] = []
        self._failed = False

    def __call__(
        self, spec: GroupSpec, *, faults: Iterable[Fault] = (), **options: Unpack[_StartOptions]
    ) -> Starting:
        return Starting(self._prepare(spec, faults, options))

    def blocking(
        self, spec: GroupSpec, *, faults: Iterable[Fault] = (), **options: Unpack[_StartOptions]
    ) -> BlockingGroup:
        """The same for `coordinator.start_blocking`."""
        return begin_blocking(self._prepare(spec, faults, options))

    def _prepare(
        self, spec: GroupSpec, faults: Iterable[Fault], options: _StartOptions
    ) -> CoordinatorLoop:
        injection = Injection(faults)
        options["launcher"] = options.get("launcher") or self._launcher
        coordinator = CoordinatorLoop(injection.plan(spec, **options))
        self._coordinators.append(coordinator)
        self._injections.append(injection)
        return coordinator

    @contextlib.contextmanager
    def _test_body(self) -> Iterator[None]:
        """Settles the body's groups as it ends, so that a problem with them fails the test itself.

        Groups that fixtures started stay open for those fixtures' teardown.
        """
        __tracebackhide__ = True
        of_fixtures = self._coordinators, self._injections
        self._coordinators, self._injections = [], []
        try:
            try:
                yield
            except BaseException:
                self._failed = True
                raise
            finally:
                self._finish()
        finally:
            self._coordinators, self._injections = of_fixtures

    def _finish(self) -> None:
        """Close what is open, then check the faults. After a failure, only abort."""
        __tracebackhide__ = True
        groups = [BlockingGroup(each) for each in self._coordinators if each.running]
        with contextlib.ExitStack() as closing:
            for group in groups:
                closing.callback(group.abort, "the test ended")
            for group in () if self._failed else groups:
                if group.status().state != "starting":
                    group.close()
        unfired = [fault for injection in self._injections for fault in injection.unfired()]
        if unfired and not self._failed:
            pytest.fail(f"a fault never fired: {'; '.join(map(str, unfired))}", pytrace=False)
