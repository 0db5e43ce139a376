"""The I/O of a supervisor's calls: sends each to the group that the machine names."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...model.errors import GroupError
from ...protocol.commands import Resolve
from ...protocol.messages import Action
from ...protocol.supervision.machine import SupervisorMachine
from ...system.executors import call_soon
from ..api.requests import CallRequest
from ..engine.loop import CoordinatorLoop


@dataclass(eq=False, slots=True)
class RoutedCall:
    """A call, or a stream up to its first item."""

    id: int
    #: Bound to the group that it was last sent to.
    request: CallRequest
    patience: float
    #: False for a question of our own, which a worker that fails every call still answers.
    by_worker: bool
    #: The answer, or else the error; None once it is withdrawn.
    outcome: asyncio.Future[Resolve | BaseException | None]
    #: Its id in that group, and whether a stream has been opened there.
    request_id: int | None = None
    opened: bool = False
    #: The last failure in which it may have been running.
    error: GroupError | None = None


class CallRouter:
    def __init__(self, machine: SupervisorMachine, step: Callable[..., None]) -> None:
        """`step(method, *args)` gives an input to the machine, and runs its commands."""
        self._machine, self._step = machine, step
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        #: Until the machine is done with them, also if their caller has left.
        self.calls: dict[int, RoutedCall] = {}

    def submit(
        self, request: CallRequest, retries: float, patience: float, *, by_worker: bool
    ) -> RoutedCall:
        call = RoutedCall(next(self._ids), request, patience, by_worker, self._loop.create_future())
        self.calls[call.id] = call
        self._step(self._machine.submit, call.id, retries, patience)
        return call

    def withdraw(self, call: RoutedCall) -> None:
        _settle(call, None)
        self._step(self._machine.withdraw, call.id)

    def withdraw_soon(self, call: RoutedCall) -> None:
        """From any thread, or from a finaliser."""
        call_soon(self._loop, self.withdraw, call)

    def send(self, id: int, coordinator: CoordinatorLoop) -> None:
        call = self.calls[id]
        call.request, call.opened = call.request.on(coordinator), False
        on_answer = partial(call_soon, self._loop, self._answered, call)
        if call.request.action == Action.OPEN:
            on_open = partial(call_soon, self._loop, _note_opening, call)
            call.request_id = call.request.hand_over(on_open)
            call.request.about(Action.NEXT, call.request_id).hand_over(on_answer)
        else:
            call.request_id = call.request.hand_over(on_answer)

    def refuse(self, id: int, error: BaseException) -> None:
        _settle(self.calls.pop(id), error)

    def note_failure(self, failed: CoordinatorLoop) -> set[int]:
        """Returns the calls that any of its ranks may have begun."""
        sent = (call for call in self.calls.values() if call.request.options.coordinator is failed)
        started = [call for call in sent if call.opened or call.request_id in failed.unanswered()]
        for call in started:
            call.error = failed.error
        return {call.id for call in started}

    def _answered(self, call: RoutedCall, answer: Resolve | None) -> None:
        if answer:  # Otherwise the group has ended, which the machine hears of by itself.
            del self.calls[call.id]
            _settle(call, answer)
            streams = call.request.action == Action.OPEN
            answered = partial(self._machine.answered, streams=streams, by_worker=call.by_worker)
            self._step(answered, call.id)


def _note_opening(call: RoutedCall, answer: Resolve | None) -> None:
    call.opened |= answer is not None


def _settle(call: RoutedCall, outcome: Resolve | BaseException | None) -> None:
    if not call.outcome.done():
        call.outcome.set_result(outcome)
