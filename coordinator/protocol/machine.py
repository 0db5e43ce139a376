"""The coordinator's decisions: an event and the time go in, commands come out. No I/O.

Each state is a class in `states/`. docs/architecture.md has the diagram.

Invariants:
- No rank is sent a phase until every rank has ended the one before.
- Every rank is sent its steps in one order.
- Until `Finish`, something that was asked for has a deadline, or nothing is asked for.
- Failure is final. `Fail` comes at most once and before `Kill`; nothing heard later is evidence.
- `Finish` comes exactly once, last.

Whoever runs the machine delivers everything that has arrived before calling `tick`, ticks at
`current.wake_at` and at least every `pace` seconds, and empties `commands` after each input.
"""

from collections.abc import Sequence

from . import messages as m
from .states.base import SharedState
from .states.live import LiveState
from .states.starting import StartingState

TICK, SLOW_TICK = 0.1, 0.2


class Machine(SharedState):
    """Takes what hosts say. The caller's and the launcher's requests go to `current`."""

    @property
    def pace(self) -> float:
        return SLOW_TICK if self.phase == "idle" or self.parked else TICK

    def start(self, now: float) -> None:
        StartingState(self).enter(now)

    def placed(self, now: float, hosts: Sequence[tuple[str, m.Launch]]) -> None:
        if isinstance(self.current, StartingState):
            self.current.launch(now, hosts)

    def receive(self, now: float, host: int, message: m.FromHost) -> None:
        if host in self.members.heard:
            self.members.heard[host] = now
            self.current.receive(now, host, message)

    def lost(self, now: float, host: int, why: str) -> None:
        if host in self.members.heard:
            self.current.lost(now, host, why)

    def tick(self, now: float) -> None:
        heartbeat = self.timeouts.heartbeat
        for host in [host for host, at in self.members.heard.items() if now - at > heartbeat]:
            self.lost(now, host, f"silent for {heartbeat:g} s (Timeouts.heartbeat)")
        if isinstance(self.current, LiveState):
            self.inspector.tick(now)  # First, since an inspection that ends may change the state.
        self.current.tick(now)
