"""Iterating over a generator that runs on the ranks.

Each item is a step of its own, asked for when the caller wants it. So a slow consumer holds the
generator back, other calls run between items, and closing falls at the same yield on every rank.
"""

import contextlib
import threading
from typing import Any, Self

from ...model.errors import CallError, CoordinatorError
from ...model.text import name_ranks
from ...protocol.commands import Resolve
from ...protocol.messages import Action
from ..engine.pending import OnAnswer
from .requests import CallRequest
from .waiting import answer, answer_blocking

_END, _NOT_YET = object(), object()
#: Answers a request for an item that comes after the close.
_CLOSED = Resolve(-1, {}, {})


class _StreamBase:
    def __init__(self, opening: CallRequest) -> None:
        self._opening, self._coordinator = opening, opening.options.coordinator
        #: Whatever the threads, the ranks get one OPEN first and nothing after SHUT.
        self._lock = threading.RLock()
        self._id: int | None = None
        self._closed = False

    def _advance(self, on_answer: OnAnswer) -> int | None:
        with self._lock:
            if self._closed:
                on_answer(_CLOSED)
                return None
            if self._id is None:
                self._id = self._opening.send(on_answer)
                return self._id
            return self._opening.about(Action.NEXT, self._id).send(on_answer)

    def _item(self, reply: Resolve | None) -> Any:
        if reply is _CLOSED:
            return _END
        item = self._opening.open(reply)
        assert reply  # Otherwise the group has ended, and `open` has raised.
        if not reply.exhausted:
            return _NOT_YET if reply.request_id == self._id else item
        if len(reply.exhausted) < len(self._opening.options.callees):
            who = name_ranks(reply.exhausted)
            raise CallError(f"{self._opening.name!r} ended on {who} while other ranks went on")
        return _END

    def _shut(self, on_answer: OnAnswer | None = None) -> int | None:
        with self._lock:
            was_open, self._closed = self._id is not None and not self._closed, True
            if was_open:
                with contextlib.suppress(CoordinatorError):  # A closing group shuts it by itself.
                    return self._opening.about(Action.SHUT, self._id).send(on_answer)
        if on_answer:
            on_answer(None)
        return None

    def __del__(self) -> None:
        self._shut()


class Stream(_StreamBase):
    """Yields a list by rank for each item. Raises as `call` does. Closed when it is dropped."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item = _NOT_YET
        try:
            while item is _NOT_YET:
                item = self._item(await answer(self._coordinator, self._advance))
        finally:
            if item is _END or item is _NOT_YET:
                self._shut()
        if item is _END:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        """Close the generator on every rank, as `async with` does."""
        await answer(self._coordinator, self._shut)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class BlockingStream(_StreamBase):
    """`Stream` for code without a loop."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = _NOT_YET
        try:
            while item is _NOT_YET:
                item = self._item(answer_blocking(self._coordinator, self._advance))
        finally:
            if item is _END or item is _NOT_YET:
                self._shut()
        if item is _END:
            raise StopIteration
        return item

    def close(self) -> None:
        """Close the generator on every rank, as `with` does."""
        answer_blocking(self._coordinator, self._shut)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
