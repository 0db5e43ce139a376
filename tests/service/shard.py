"""The worker that the service's tests configure. They copy it beside their configuration."""

import asyncio
import dataclasses
import subprocess
import time
from pathlib import Path

import torch


class BadPrompt(Exception):
    pass


class BadLength(ValueError):
    pass


@dataclasses.dataclass
class Answer:
    text: str
    scores: torch.Tensor


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.005)


class Shard:
    def __init__(self, ctx, gate=None, fail=None):
        self.ctx = ctx
        self.yielded = self.streams_closed = self.streams_open = 0
        self.model = torch.nn.Identity()
        if gate and ctx.rank == 1:
            ctx.progress("loading <b>shard</b> 1 of 2")
            wait_for_file(gate)
        if fail and ctx.rank == 1:
            raise RuntimeError(fail)

    @property
    def secret(self):
        raise AssertionError("a property was evaluated")

    def _hidden(self):
        return "private"

    def close(self):
        print("worker closed")

    def total(self, number, times=1):
        summed = self.ctx.tp.all_reduce(torch.tensor([float(number + self.ctx.rank)]))
        return summed.item() * times

    def evaluate(self, source):
        return eval(source)

    def fail(self, error):
        raise error

    def size(self, value):
        return len(value)

    def echo(self, value):
        return value

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    def answer(self):
        return Answer("é", torch.tensor([0.5, -torch.inf]))

    def opaque(self):
        return object()

    def reject(self, kind):
        raise {"value": ValueError, "prompt": BadPrompt, "length": BadLength}[kind]("too long")

    def crash(self, text):
        if self.ctx.rank == 1:
            raise RuntimeError(text)
        return self.total(0)

    def held(self, gate, number=0):
        wait_for_file(gate)
        return self.total(number)

    def count(self, limit, fail_at=None, gate=None, padding=0):
        try:
            for number in range(limit):
                if number == fail_at:
                    raise ValueError(f"no {number}")
                yield " " * padding if padding else self.total(number)
                self.yielded += 1
                if gate:
                    wait_for_file(gate)
        finally:
            self.streams_closed += 1

    def late(self, gate, say=None):
        if self.ctx.rank == 1:
            print(say)
            wait_for_file(gate)
        return self.total(0)

    def uneven(self, steps):
        for _ in range(steps):
            time.sleep(0.02 + 0.04 * self.ctx.rank)
            self.total(0)
        return steps

    def slow_and_then_hung(self, hang, gate):
        """Rank 1 is a straggler until the file `hang` exists. Then rank 0 waits for `gate`."""
        while not self.ctx.tp.all_reduce(torch.tensor([float(Path(hang).exists())])):
            time.sleep(0.02 + 0.04 * (self.ctx.rank == 1))
        if self.ctx.rank == 0:
            wait_for_file(gate)
        return self.total(0)

    def nothing(self):
        yield None

    def open_streams(self, limit):
        self.streams_open += 1
        try:
            for _ in range(limit):
                yield self.streams_open
        finally:
            self.streams_open -= 1

    async def count_later(self, limit):
        for number in range(limit):
            yield await self.later(number)

    def streams(self):
        return [self.streams_closed, self.yielded]

    def end_a_child(self):
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        return child.wait(10)
