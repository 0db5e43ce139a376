"""Starts a group with faults planted in it, and learns which of them fired."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ..control.api.group import BlockingGroup
from ..control.api.start import Starting, begin_blocking
from ..control.engine.loop import CoordinatorLoop
from ..control.engine.plan import StartPlan, prepare
from ..launchers.base import Launcher
from ..model.errors import SpecError
from ..model.spec import GroupSpec, Phase, check_choice, check_count
from ..model.status import Event
from .faults import PROCESS_KINDS, Fault, FaultHook, announcement


class Injection:
    """The faults of one group."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        if not isinstance(faults, Iterable) or isinstance(faults, str):
            raise SpecError(f"faults must be a list of Fault objects, not {faults!r}")
        self._faults = tuple(faults)
        for fault in self._faults:
            if not isinstance(fault, Fault):
                raise SpecError(f"faults must hold Fault objects, not {fault!r}")
        self._armed = {announcement(*pair): pair[1] for pair in enumerate(self._faults)}

    def unfired(self) -> list[Fault]:
        return list(self._armed.values())

    def plan(self, spec: GroupSpec, *args: Any, **options: Any) -> StartPlan:
        if not self._faults:
            return prepare(spec, *args, **options)
        plan = prepare(spec, *args, **options, hook=FaultHook(self._faults))  # type: ignore[misc]
        for fault in self._faults:
            _check_target(fault, plan)
            fault.fired = False
        return replace(plan, on_event=partial(self._listen, plan.on_event))

    def _listen(self, on_event: Callable[[Event], object] | None, event: Event) -> None:
        if event.kind == "notice" and (fault := self._armed.pop(event.message, None)):
            fault.fired = True
        if on_event is not None:
            on_event(event)


def _check_target(fault: Fault, plan: StartPlan) -> None:
    spec, phases = plan.spec, ("launch", *(name for name, _ in plan.phases), "close")
    check_count("a fault's rank", fault.rank, 0, spec.world_size - 1)
    if fault.phase is not None:
        check_choice("a fault's phase", fault.phase, phases)
    if fault.rank == spec.driver_rank and fault.kind in PROCESS_KINDS:
        raise SpecError(
            f"the fault {fault} would strike this very process, which hosts driver_rank; "
            "use 'raise', 'hang' or 'slow' there"
        )


def start(
    spec: GroupSpec,
    *,
    faults: Iterable[Fault] = (),
    worker: Callable[..., object] | None = None,
    phases: Iterable[Phase] = (),
    launcher: Launcher | None = None,
    on_event: Callable[[Event], object] | None = None,
    owner: int | None = None,
) -> Starting:
    """`coordinator.start`, with faults. Each sends a `notice` event as it fires."""
    plan = Injection(faults).plan(spec, worker, phases, launcher, on_event, owner)
    return Starting(CoordinatorLoop(plan))


def start_blocking(
    spec: GroupSpec,
    *,
    faults: Iterable[Fault] = (),
    worker: Callable[..., object] | None = None,
    phases: Iterable[Phase] = (),
    launcher: Launcher | None = None,
    on_event: Callable[[Event], object] | None = None,
    owner: int | None = None,
) -> BlockingGroup:
    """`coordinator.start_blocking`, with faults."""
    plan = Injection(faults).plan(spec, worker, phases, launcher, on_event, owner)
    return begin_blocking(CoordinatorLoop(plan))
