"""Exactly once and in order, from one rank to another, over connections that may drop.

The sender numbers its messages from 1 and keeps each until it is acknowledged. Every connection
starts with the oldest one kept. The receiver takes only the number it expects next.
"""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Outbox(Generic[T]):
    def __init__(self) -> None:
        self.kept: deque[T] = deque()
        self.acknowledged = 0

    @property
    def next_number(self) -> int:
        return self.acknowledged + len(self.kept) + 1

    def keep(self, message: T) -> None:
        """`message` carries `next_number`."""
        self.kept += (message,)  # No signal handler runs after this, as one may after a call.

    def acknowledge(self, received: int) -> None:
        while self.acknowledged < received:
            self.kept.popleft()
            self.acknowledged += 1


class Inbox:
    def __init__(self) -> None:
        self.received = 0

    def accept(self, number: int) -> bool:
        """Whether to handle it. A message that comes early is still kept, and will come again."""
        if number != self.received + 1:
            return False
        self.received = number
        return True
