"""One communicator of all the simulated ranks."""

import random
from collections.abc import Callable
from typing import Protocol

from .clock import Clock, Pausable


class Member(Protocol):
    network: Pausable
    issued: int

    def do(self, action: Callable[[], None]) -> None: ...
    def collective_ended(self) -> None: ...
    def collective_broke(self) -> None: ...


class Fabric:
    def __init__(self, clock: Clock, rng: random.Random, size: int) -> None:
        self._clock, self._random, self._size = clock, rng.random, size
        #: By sequence number, which is all that pairs collectives, as in gloo and NCCL.
        self._waiting: dict[int, list[Member]] = {}
        self._disconnected = False

    def enter(self, rank: Member) -> None:
        rank.network.run(self._arrive, rank)

    def _arrive(self, rank: Member) -> None:
        if self._disconnected:
            self._wake(rank, rank.collective_broke)
            return
        present = self._waiting.setdefault(rank.issued, [])
        present.append(rank)
        if len(present) == self._size:
            for member in self._waiting.pop(rank.issued):
                self._wake(member, member.collective_ended)

    def disconnect(self) -> None:
        """A member has closed its connections, so no collective can end any more."""
        self._disconnected = True
        waiting, self._waiting = self._waiting, {}
        for present in waiting.values():
            for rank in present:
                self._wake(rank, rank.collective_broke)

    def _wake(self, rank: Member, action: Callable[[], None]) -> None:
        self._clock.after(self._random() * 0.002, rank.network.run, rank.do, action)
