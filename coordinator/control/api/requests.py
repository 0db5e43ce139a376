"""A call as the caller's side sees it: serialized on the way out, deserialized on the way back.

Both happen on the caller's threads, because pickling runs the user's code.
"""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...model.errors import CallError, CoordinatorError, SpecError
from ...model.spec import check_count, check_seconds
from ...model.text import name_ranks, printable, shorten
from ...protocol.commands import Resolve
from ...protocol.messages import Action, Payload, Step
from ...protocol.states.base import MachineState
from ...wire.exceptions import rebuild
from ...wire.gpu_tensors import arriving_on, current_gpu
from ...wire.serialization import deserialize, serialize
from ..engine.loop import CoordinatorLoop
from ..engine.pending import OnAnswer

Target = str | Callable[..., Any]
Recover = type[BaseException] | Iterable[type[BaseException]]
ArgsByRank = Sequence[Sequence[Any]] | Mapping[int, Sequence[Any]]


def name_of(target: object) -> str:
    if isinstance(target, str):
        return target
    if not callable(target):
        raise CallError(f"a target is a method's name or a function, not {shorten(repr(target))}")
    while isinstance(target, partial):
        target = target.func
    return str(getattr(target, "__name__", type(target).__name__))


def ended(coordinator: CoordinatorLoop) -> CoordinatorError:
    """What a request gets when the group has no answer for it."""
    return coordinator.error or CallError("the group is closed")


def raise_ended(coordinator: CoordinatorLoop) -> Any:
    coordinator.seen = True
    raise ended(coordinator).with_traceback(None)


@dataclass(frozen=True)
class CallOptions:
    coordinator: CoordinatorLoop
    timeout: float
    ranks: tuple[int, ...] | None = None
    reply_from: int | None = None
    recover: tuple[type[BaseException], ...] = ()
    name: str | None = None
    #: Each rank gets one such call at a time; see `protocol/held_calls.py`.
    in_turn: bool = False
    #: Whether large arguments may be shared, where this group's hosts allow it.
    shares: bool = True

    def changed(
        self,
        timeout: float | None,
        ranks: Iterable[int] | None,
        reply_from: int | None,
        recover: Recover | None,
        name: str | None,
    ) -> "CallOptions":
        new, last = self, self.coordinator.plan.spec.world_size - 1
        if timeout is not None:
            check_seconds("timeout", timeout)
            new = replace(new, timeout=timeout)
        if ranks is not None:
            chosen = tuple(ranks) if isinstance(ranks, Iterable) else ()
            for rank in chosen:
                check_count("each of ranks", rank, 0, last)
            if not chosen or len(set(chosen)) < len(chosen):
                raise SpecError(f"ranks must list one or more ranks, each once, not {ranks!r}")
            new = replace(new, ranks=chosen)
        if reply_from is not None:
            check_count("reply_from", reply_from, 0, last)
            new = replace(new, reply_from=reply_from)
        if new.reply_from is not None and new.reply_from not in new.callees:
            raise SpecError(f"reply_from is {new.reply_from}, which is not among ranks {new.ranks}")
        if recover is not None:
            kinds = tuple(recover) if isinstance(recover, Iterable) else (recover,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise SpecError(f"recover must hold exception classes, not {recover!r}")
            new = replace(new, recover=kinds)
        if name is not None:
            if not (isinstance(name, str) and name and name.isprintable()):
                raise SpecError(f"name must be printable text, not {shorten(repr(name), 60)}")
            new = replace(new, name=name)
        return new

    def _name(self, target: Target) -> str:
        own = name_of(target)  # It also checks the target.
        return self.name or own

    @property
    def callees(self) -> Sequence[int]:
        return self.ranks or range(self.coordinator.plan.spec.world_size)

    def request(
        self, target: Target, args: Sequence[Any], kwargs: Mapping[str, Any], stream: bool = False
    ) -> "CallRequest":
        action = Action.OPEN if stream else Action.CALL
        return CallRequest(self, action, self._name(target), self._serialize(target, args, kwargs))

    def request_each(self, target: Target, args_by_rank: ArgsByRank) -> "CallRequest":
        name, ranks = self._name(target), self.callees
        if not isinstance(args_by_rank, Mapping | list | tuple) or len(args_by_rank) != len(ranks):
            raise SpecError(f"args_by_rank must have one entry for each of {name_ranks(ranks)}")
        given: Any = args_by_rank
        if not isinstance(given, Mapping):
            given = dict(zip(ranks, given, strict=True))
        for rank in ranks:
            if not isinstance(given.get(rank), tuple | list):
                found = shorten(repr(given.get(rank)), 60)
                raise SpecError(
                    f"args_by_rank needs a tuple of arguments for rank {rank}, not {found}"
                )
        each = {rank: self._serialize(target, given[rank], {}) for rank in ranks}
        return CallRequest(self, Action.CALL, name, None, each)

    def _serialize(self, target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Payload:
        local = self.shares and self.coordinator.plan.lease.local
        try:
            value = (target, args, kwargs, self.recover)
            return serialize(value, self.coordinator.memfd_cache if local else "copy")
        except Exception as error:
            message = f"{self._name(target)!r} or one of its arguments can't be pickled: {error}"
            raise CallError(message) from error


@dataclass(slots=True)
class CallRequest:
    options: CallOptions
    action: int
    name: str
    payload: Payload
    each: dict[int, Payload] | None = None

    def on(self, coordinator: CoordinatorLoop) -> "CallRequest":
        """The same call, for another group of the same spec."""
        if coordinator is self.options.coordinator:
            return self
        return replace(self, options=replace(self.options, coordinator=coordinator))

    def about(self, action: Action, stream: int | None) -> "CallRequest":
        """A further step of the stream that this has opened."""
        return CallRequest(self.options, action, self.name, stream)

    def send(self, on_answer: OnAnswer | None) -> int:
        if self.options.coordinator.closing and not self.options.coordinator.error:
            raise CallError(f"can't call {self.name!r}: the group is closed or closing")
        return self.hand_over(on_answer)

    def hand_over(self, on_answer: OnAnswer | None) -> int:
        """A closing group never runs it."""
        options = self.options
        reply = None if options.reply_from is None else (options.reply_from,)
        rest = int(self.action), self.name, self.payload, options.ranks, reply, self.each

        def feed(state: MachineState, now: float, request_id: int) -> None:
            submit = state.submit_in_turn if options.in_turn else state.submit
            submit(now, Step(request_id, *rest), options.timeout)

        return options.coordinator.request(feed, on_answer)

    def open(self, answer: Resolve | None) -> Any:
        """The results, or the error."""
        options = self.options
        if answer is None:
            return raise_ended(options.coordinator)
        if answer.errors:
            raise self._error(answer)
        values = answer.values
        try:
            if options.reply_from is not None:
                return _deserialized(values[options.reply_from])
            return [_deserialized(values[rank]) for rank in options.callees]
        except (Exception, SystemExit) as error:  # An import may call sys.exit().
            raise CallError(f"a result of {self.name!r} can't be unpickled: {error!r}") from error

    def _error(self, answer: Resolve) -> CallError:
        errors = {rank: rebuild(answer.errors[rank]) for rank in sorted(answer.errors)}
        first = answer.errors[min(errors)]
        reason = printable(shorten(f"{first.type}: {first.message}"))
        error = CallError(f"{self.name!r} failed on {name_ranks(errors)}: {reason}", errors)
        error.__cause__ = errors[min(errors)]
        return error

    def submit(self) -> "CallFuture":
        coordinator = self.options.coordinator
        future, gpu = CallFuture(coordinator), current_gpu()

        def complete(answer: Resolve | None) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    if answer is None:
                        future.set_exception(ended(coordinator))
                    else:
                        with arriving_on(gpu):
                            results = self.open(answer)
                        future.set_result(results)
                except CallError as error:
                    future.set_exception(error)

        def on_answer(answer: Resolve | None) -> None:
            if threading.current_thread() is coordinator.thread:
                coordinator.results.put(partial(complete, answer))
            else:
                complete(answer)

        coordinator.pending.ask_if_awaited(self.send(on_answer), future._is_awaited)
        return future


def _deserialized(payload: Payload) -> Any:
    return None if payload is None else deserialize(payload)


class CallFuture(Future[Any]):
    """A `concurrent.futures.Future` that can also be awaited.

    A failure counts as seen only when somebody reads it. Unread futures are the classic hang.
    """

    def __init__(self, coordinator: CoordinatorLoop) -> None:
        super().__init__()
        self._coordinator = coordinator
        #: An item for each thread that is blocked on it.
        self._readers: list[None] = []

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()

    def _is_awaited(self) -> bool:
        """`concurrent.futures.wait` adds a waiter, and an `await` a callback."""
        return bool(self._readers or vars(self)["_waiters"] or vars(self)["_done_callbacks"])

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._readers.append(None)
        try:
            error = super().exception(timeout)
        finally:
            self._readers.pop()
        if error is not None and error is self._coordinator.error:
            self._coordinator.seen = True
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result(0)
