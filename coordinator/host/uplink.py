"""An agent's messages to the coordinator, in order and in batches, and its ranks' output."""

import asyncio
import time
from typing import Literal

from ..protocol.messages import AsTuple, Done, FlushOutput, FromHost, Output, Query, Step, Swept
from ..wire.channel import Channel

_BATCH_WAIT = 0.005
DONE_STEP = Done._fields.index("step")
#: Output is not read while this much of it waits, so that it can't bury a report of a failure.
_MAX_BACKLOG = 4 << 20
_Message = FromHost | Output | FlushOutput | Query | AsTuple


class Uplink:
    def __init__(self, channel: Channel, console: Channel | None = None) -> None:
        """With a `console`, output goes there and not to the coordinator."""
        self.channel, self._console = channel, console
        self._batch: list[_Message] = []
        self._owed: dict[int, int] = {}
        #: Those steps, less their payloads; and since when the oldest has been the oldest.
        self._unanswered: dict[int, tuple[int, str]] = {}
        self._oldest_since = 0.0
        self._timer_set = False
        #: At most this much of the channel's backlog is output. The rest is results.
        self._unsent_output = 0

    def expect(self, step: Step, answers: int) -> None:
        if not self._owed:
            self._oldest_since = time.monotonic()
        self._owed[step.id], self._unanswered[step.id] = answers, (step.action, step.name)

    def oldest_step(self) -> tuple[Step, float] | None:
        """Of those that a rank here has not answered, with its age."""
        for id, about in self._unanswered.items():
            return Step(id, *about), time.monotonic() - self._oldest_since
        return None

    def done(self, done: AsTuple) -> None:
        """Held back briefly, so that a host's answers to one step wake the coordinator once."""
        if self.settle(done[DONE_STEP]):
            self.send(done)
        else:
            self.send_soon(done)

    def send_soon(self, message: FromHost | AsTuple) -> None:
        self._batch.append(message)
        if not self._timer_set:
            self._timer_set = True
            asyncio.get_running_loop().call_later(_BATCH_WAIT, self._expire)

    def settle(self, step: int) -> bool:
        """Count one answer. Whether it was the last."""
        if owed := self._owed.pop(step, 1) - 1:
            self._owed[step] = owed
        elif self._unanswered.pop(step, None) and self._owed:
            self._oldest_since = time.monotonic()
        return not owed

    def send(self, message: _Message) -> None:
        self._batch.append(message)
        self._flush()

    def output(self, rank: int | None, stream: Literal["stdout", "stderr"], data: bytes) -> None:
        if self._console:
            self._console.send(Output(rank, stream, data))
            return
        self._unsent_output = min(self._unsent_output, self.channel.backlog)
        self._flush()
        before = self.channel.backlog
        self.send(Output(rank, stream, data))
        self._unsent_output += max(0, self.channel.backlog - before)

    def after_output(self, message: FlushOutput) -> None:
        (self._console or self).send(message)

    def is_congested(self) -> bool:
        """Whether the caller is not taking output, as when it is stopped."""
        if self._console:
            return self._console.backlog > _MAX_BACKLOG
        return min(self._unsent_output, self.channel.backlog) > _MAX_BACKLOG

    def swept(self, swept: Swept) -> None:
        """The last message, also of the output."""
        self.send(swept)
        if self._console:
            self._console.send(swept)

    def script_ended(self) -> None:
        """Tells a node's command that all of its ranks have ended well."""
        self._flush()
        if self._console:
            self._console.send("ended")

    def _expire(self) -> None:
        self._timer_set = False
        self._flush()

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self.channel.send(batch)
