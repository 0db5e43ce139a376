"""A started group, for code with an event loop and for code without one."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from ...diagnosis.evidence import Verdict
from ...diagnosis.report.inspection import Inspection
from ...model.errors import FailureKind, SpecError
from ...model.status import Status
from ...protocol.commands import Resolve
from ...protocol.messages import Action
from ...rank.context import RankContext
from ...wire.error_origin import lost_peer
from ...wire.exceptions import capture
from ...wire.serialization import serialize
from ..engine.loop import CoordinatorLoop
from ..engine.pending import OnAnswer
from .requests import (
    ArgsByRank,
    CallFuture,
    CallOptions,
    CallRequest,
    Recover,
    Target,
    name_of,
    raise_ended,
)
from .streams import BlockingStream, Stream
from .waiting import Ask, answer, answer_blocking, despite_cancellation, despite_interruption


class _CallsBase:
    def __init__(self, options: CallOptions) -> None:
        self._options, self._coordinator = options, options.coordinator

    def submit(self, target: Target, /, *args: Any, **kwargs: Any) -> CallFuture:
        """Makes a call from any thread, and returns a future that can also be awaited."""
        return self._options.request(target, args, kwargs).submit()


class Calls(_CallsBase):
    """The ways to call a group. `target` is a worker's method by name, or a function of `ctx`.

    If it returns a `concurrent.futures.Future`, the rank goes on and replies when that is done.
    """

    def options(
        self,
        *,
        timeout: float | None = None,
        ranks: Iterable[int] | None = None,
        reply_from: int | None = None,
        recover: Recover | None = None,
        name: str | None = None,
    ) -> "Calls":
        """Returns a view of the group whose calls have these options, or raises `SpecError`.

        Args:
            timeout: Replaces `Timeouts.call`.
            ranks: Only these ranks run the call, and the results come in this order.
            reply_from: The call returns this rank's result alone, in place of a list.
            recover: Errors of these types raise a `CallError` and leave the group alive, provided
                that every rank finishes and no operation is half done.
            name: What events and reports call it.
        """
        return Calls(self._options.changed(timeout, ranks, reply_from, recover, name))

    async def call(self, target: Target, /, *args: Any, **kwargs: Any) -> Any:
        """Run `target` on every rank for a list of results. Raises `CallError` or `GroupError`."""
        request = self._options.request(target, args, kwargs)
        return request.open(await answer(self._coordinator, request.send))

    async def call_each(self, target: Target, args_by_rank: ArgsByRank) -> Any:
        """`call`, with a tuple of arguments for each rank."""
        request = self._options.request_each(target, args_by_rank)
        return request.open(await answer(self._coordinator, request.send))

    def stream(self, target: Target, /, *args: Any, **kwargs: Any) -> Stream:
        """Iterate over what `target`, a generator, yields."""
        return Stream(self._options.request(target, args, kwargs, stream=True))


class BlockingCalls(_CallsBase):
    """`Calls` for code without a loop: its methods block."""

    def options(
        self,
        *,
        timeout: float | None = None,
        ranks: Iterable[int] | None = None,
        reply_from: int | None = None,
        recover: Recover | None = None,
        name: str | None = None,
    ) -> "BlockingCalls":
        return BlockingCalls(self._options.changed(timeout, ranks, reply_from, recover, name))

    def call(self, target: Target, /, *args: Any, **kwargs: Any) -> Any:
        request = self._options.request(target, args, kwargs)
        return request.open(answer_blocking(self._coordinator, request.send))

    def call_each(self, target: Target, args_by_rank: ArgsByRank) -> Any:
        request = self._options.request_each(target, args_by_rank)
        return request.open(answer_blocking(self._coordinator, request.send))

    def stream(self, target: Target, /, *args: Any, **kwargs: Any) -> BlockingStream:
        return BlockingStream(self._options.request(target, args, kwargs, stream=True))


class _GroupBase(_CallsBase):
    """What both kinds of group do, less the waiting."""

    def __init__(self, coordinator: CoordinatorLoop) -> None:
        super().__init__(CallOptions(coordinator, coordinator.plan.spec.timeouts.call))

    def status(self) -> Status:
        """A snapshot of the group, in any state."""
        return self._coordinator.status()

    @property
    def ctx(self) -> RankContext:
        """The context of `driver_rank`, whose collectives the caller may use inline."""
        if self._coordinator.hosts.hosted is None:
            raise SpecError("group.ctx needs a GroupSpec with driver_rank")
        return self._coordinator.hosts.hosted.runtime.ctx

    def _ask_close(self, on_answer: OnAnswer) -> int:
        self._coordinator.closing = True
        return self._coordinator.request(lambda state, now, _: state.close(now), on_answer)

    def _ask_inspection(self, on_answer: OnAnswer) -> int:
        return self._coordinator.request(lambda state, now, id: state.inspect(now, id), on_answer)

    def _ask_drain(self, on_answer: OnAnswer) -> int:
        return self._coordinator.request(lambda state, now, id: state.drain(now, id), on_answer)

    def _ask_leave(self, error: BaseException) -> Ask:
        rank = self._coordinator.plan.spec.driver_rank
        if rank is None or error is self._coordinator.error or not lost_peer(error):
            return self._coordinator.aborting(f"the caller's block raised {type(error).__name__}")
        report = capture(error)  # The caller is a victim; the cause is about to be reported.
        request = self._coordinator.request
        return partial(request, lambda state, now, _: state.caller_failed(now, rank, report))

    def _raise_failure(self) -> None:
        if self._coordinator.error:
            raise_ended(self._coordinator)

    def _aborted(self) -> None:
        """Whoever aborts a group needs no telling, unless it had failed for another reason."""
        if (error := self._coordinator.error) and error.kind == FailureKind.ABORTED:
            self._coordinator.seen = True

    def _left(self, error: BaseException) -> None:
        self._aborted()
        if not self._coordinator.seen and isinstance(error, Exception):
            self._raise_failure()

    def _inspection(self, reply: Resolve | None) -> Inspection:
        return (reply and reply.inspection) or raise_ended(self._coordinator)


class Group(_GroupBase, Calls):
    """A ready group. Its methods work from any task, loop or thread, but not in a fork."""

    async def wait(self) -> None:
        """Return when the group is closed; raise its `GroupError` when it fails."""
        await answer(self._coordinator, partial(self._coordinator.request, None))
        self._raise_failure()

    async def drain(self) -> None:
        """Return when no call, message or hold is left anywhere, or raise `GroupError`."""
        if not await answer(self._coordinator, self._ask_drain):
            self._raise_failure()

    async def inspect(self) -> Inspection:
        """The current call, who waits for whom, stacks and stragglers. It harms no rank."""
        return self._inspection(await answer(self._coordinator, self._ask_inspection))

    async def close(self) -> None:
        """Drain, close the workers and reap, or raise `GroupError`. Cancelling it aborts."""
        known = self._coordinator.error is not None and self._coordinator.seen
        try:
            await answer(self._coordinator, self._ask_close)
        except BaseException:
            await self.abort("close() was cancelled")
            raise
        if not known:
            self._raise_failure()

    async def abort(self, reason: str = "abort() was called") -> None:
        """Kill and reap every rank. Pending and later calls raise `GroupError`."""
        await despite_cancellation(self._coordinator, self._coordinator.aborting(str(reason)))
        self._aborted()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            await self.close()
        else:
            await despite_cancellation(self._coordinator, self._ask_leave(error))
            self._left(error)


class BlockingGroup(_GroupBase, BlockingCalls):
    """`Group` for code without a loop: its methods block."""

    def wait(self) -> None:
        answer_blocking(self._coordinator, partial(self._coordinator.request, None))
        self._raise_failure()

    def drain(self) -> None:
        if not answer_blocking(self._coordinator, self._ask_drain):
            self._raise_failure()

    def inspect(self) -> Inspection:
        return self._inspection(answer_blocking(self._coordinator, self._ask_inspection))

    def close(self) -> None:
        known = self._coordinator.error is not None and self._coordinator.seen
        try:
            answer_blocking(self._coordinator, self._ask_close)
        except BaseException:
            self.abort("close() was interrupted")
            raise
        if not known:
            self._raise_failure()

    def abort(self, reason: str = "abort() was called") -> None:
        despite_interruption(self._coordinator, self._coordinator.aborting(str(reason)))
        self._aborted()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            despite_interruption(self._coordinator, self._ask_leave(error))
            self._left(error)


async def run_script(group: Group, script: Callable[[RankContext], object]) -> None:
    """Runs `script` as each rank's program, whose ranks may finish at different times."""
    request = CallRequest(group._options, Action.SCRIPT, name_of(script), serialize(script))
    request.open(await answer(group._coordinator, request.send))


def fail_group(group: BlockingGroup, verdict: Verdict) -> None:
    """Fails the group for a verdict of the caller's own, waits for its end and raises its error."""
    coordinator = group._coordinator
    ask = partial(coordinator.request, lambda state, now, _: state.fail(now, verdict))
    answer_blocking(coordinator, ask)
    raise_ended(coordinator)


for _blocking in (BlockingCalls, BlockingGroup):  # For `help()`: each method is its async twin.
    for _name, _method in vars(_blocking).items():
        if not _name.startswith("_"):
            _method.__doc__ = getattr(Group, _name).__doc__
