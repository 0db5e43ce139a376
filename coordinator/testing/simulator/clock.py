"""Virtual time, and connections that deliver in order after seeded delays."""

import heapq
import itertools
import random
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[..., None], *args: Any) -> None:
        """Actions for one moment run in the order given."""
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action, args))

    def after(self, delay: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, args))

    def run(self, until: float) -> None:
        agenda = self._agenda
        while agenda and agenda[0][0] <= until:
            self.now, _, action, args = heapq.heappop(agenda)
            action(*args)

    def stop(self) -> None:
        self._agenda.clear()


class Pausable:
    """Holds actions back while it is shut, as a stopped process or a cut network does."""

    def __init__(self) -> None:
        self.shut = 0
        self._held: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def run(self, action: Callable[..., None], *args: Any) -> None:
        if self.shut:
            self._held.append((action, args))
        else:
            action(*args)

    def close(self) -> None:
        self.shut += 1

    def open(self) -> None:
        self.shut -= 1
        if not self.shut:
            held, self._held = self._held, []
            for action, args in held:
                self.run(action, *args)


class SimLink:
    """One direction of one connection. Links overtake each other, but each keeps its order."""

    def __init__(self, clock: Clock, rng: random.Random, latency: float, gate: Pausable) -> None:
        self._clock, self._random, self._latency, self._gate = clock, rng.random, latency, gate
        self._last = 0.0

    def send(self, deliver: Callable[..., None], *args: Any) -> None:
        chance = self._random()
        delay = self._latency * (0.5 + chance) + (0.1 * self._random() if chance > 0.97 else 0)
        self._last = max(self._last, self._clock.now + delay)
        self._clock.at(self._last, self._gate.run, deliver, *args)
