"""Calls and streams on a supervisor, which go to whichever group is current."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...model.errors import SpecError
from ...model.spec import check_count, check_seconds
from ...protocol.commands import Resolve
from ..api.requests import ArgsByRank, CallOptions, CallRequest, Recover, Target
from ..api.streams import Stream
from ..engine.pending import OnAnswer
from .loop import SupervisorLoop
from .router import RoutedCall


class SupervisorCalls:
    """The ways to call a supervisor's current group; see `Calls`. Use its event loop.

    While no group is ready they wait for one, in order. A call that may have started on a group
    that fails raises its `GroupError`, unless `retries` allows another try.
    """

    def __init__(
        self, runner: SupervisorLoop, options: CallOptions, retries: float, wait: float | None
    ) -> None:
        self._runner, self._options, self._retries, self._wait = runner, options, retries, wait

    def options(
        self,
        *,
        retries: float | None = None,
        wait: float | None = None,
        timeout: float | None = None,
        ranks: Iterable[int] | None = None,
        reply_from: int | None = None,
        recover: Recover | None = None,
        name: str | None = None,
    ) -> "SupervisorCalls":
        """A view with the options of `Calls.options`, and two more. Raises `SpecError`.

        A call that may have started is repeated up to `retries` times; a stream, only before its
        first item. After `wait` seconds without a group, by default `timeout`, comes a `CallError`.
        """
        if retries is not None and retries != math.inf:
            check_count("retries", retries, 0, 10**9)
        if wait is not None:
            check_seconds("wait", wait, zero=True)
        return SupervisorCalls(
            self._runner,
            self._options.changed(timeout, ranks, reply_from, recover, name),
            self._retries if retries is None else retries,
            self._wait if wait is None else wait,
        )

    async def call(self, target: Target, /, *args: Any, **kwargs: Any) -> Any:
        """Run `target` on every rank for a list of results. Raises `CallError` or `GroupError`."""
        return await self._call(self._fresh_options().request(target, args, kwargs))

    async def call_each(self, target: Target, args_by_rank: ArgsByRank) -> Any:
        """`call`, with a tuple of arguments for each rank."""
        return await self._call(self._fresh_options().request_each(target, args_by_rank))

    def stream(self, target: Target, /, *args: Any, **kwargs: Any) -> Stream:
        """Iterate over what `target`, a generator, yields. All items come from one group."""
        opening = self._fresh_options().request(target, args, kwargs, stream=True)
        return _SupervisedStream(opening, self)

    def _fresh_options(self) -> CallOptions:
        if self._options.coordinator is not self._runner.latest:
            self._options = replace(self._options, coordinator=self._runner.latest)
        return self._options

    def _check_loop(self) -> None:
        if not hasattr(self._runner, "loop"):
            raise SpecError("enter the Supervisor first, with `async with`")
        if asyncio.get_running_loop() is not self._runner.loop:
            raise SpecError("use a Supervisor from the event loop that entered it")

    def _submit(self, request: CallRequest, *, by_worker: bool = True) -> RoutedCall:
        self._check_loop()
        patience = self._options.timeout if self._wait is None else self._wait
        return self._runner.router.submit(request, self._retries, patience, by_worker=by_worker)

    async def _call(self, request: CallRequest, *, by_worker: bool = True) -> Any:
        call = self._submit(request, by_worker=by_worker)
        try:
            outcome = await call.outcome
        except asyncio.CancelledError:
            self._runner.router.withdraw(call)
            raise
        return call.request.open(self._answer(outcome))

    def _answer(self, outcome: Resolve | BaseException | None) -> Resolve | None:
        if not isinstance(outcome, BaseException):
            return outcome
        self._runner.error_seen |= outcome is self._runner.error
        raise outcome.with_traceback(None)


class _SupervisedStream(Stream):
    """The supervisor has it until its first item. Then it is a stream of the group that gave it."""

    def __init__(self, opening: CallRequest, calls: SupervisorCalls) -> None:
        super().__init__(opening)
        self._calls = calls
        self._first: RoutedCall | None = None

    async def __anext__(self) -> Any:
        if self._first is None and not self._closed:
            return await self._first_item()
        if self._first and self._id is None:  # Another task is waiting for the first item.
            await asyncio.wait([self._first.outcome])
        return await super().__anext__()

    async def _first_item(self) -> Any:
        options = self._opening.options
        in_turn = replace(self._opening, options=replace(options, in_turn=True))
        self._first = first = self._calls._submit(in_turn)
        try:
            answer = self._calls._answer(await first.outcome)
            self._bind(first)
            if self._closed or answer is None or self._is_end(answer):
                raise StopAsyncIteration
            self._opening = replace(in_turn, options=options).on(self._coordinator)
            return self._item(answer)
        except BaseException:
            self._shut()
            raise

    def _is_end(self, answer: Resolve) -> bool:
        return len(answer.exhausted) == len(self._opening.options.callees)

    def _bind(self, first: RoutedCall) -> None:
        self._opening, self._id = first.request, first.request_id
        self._coordinator = first.request.options.coordinator

    def _shut(self, on_answer: OnAnswer | None = None) -> int | None:
        if self._first is None or self._closed:
            return super()._shut(on_answer)
        if self._id is None:
            self._bind(self._first)
        try:
            return super()._shut(on_answer)
        finally:  # Only now, since a replaced group is closed as soon as it has no stream left.
            self._calls._runner.router.withdraw(self._first)

    def __del__(self) -> None:
        if self._first and not self._closed:  # This may interrupt the machine, or be on any thread.
            super()._shut()
            self._calls._runner.router.withdraw_soon(self._first)
