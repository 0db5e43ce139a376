"""The network between ranks: one communicator of all of them, and their peer messages."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rank import SimRank
    from .world import World


class Fabric:
    def __init__(self, world: "World") -> None:
        self._world = world
        #: By sequence number, which is all that pairs collectives, as in gloo and NCCL.
        self._waiting: dict[int, list[SimRank]] = {}
        self._disconnected = False

    def enter(self, rank: "SimRank") -> None:
        rank.host.network.run(self._arrive, rank)

    def _arrive(self, rank: "SimRank") -> None:
        if self._disconnected:
            self._wake(rank, rank.collective_broke)
            return
        present = self._waiting.setdefault(rank.issued, [])
        present.append(rank)
        if len(present) == len(self._world.ranks):
            for member in self._waiting.pop(rank.issued):
                self._wake(member, member.collective_ended)

    def disconnect(self) -> None:
        """A member has closed its connections, so no collective can end any more."""
        self._disconnected = True
        waiting, self._waiting = self._waiting, {}
        for present in waiting.values():
            for rank in present:
                self._wake(rank, rank.collective_broke)

    def _wake(self, rank: "SimRank", action: Callable[[], None]) -> None:
        self._world.clock.after(
            self._world.random() * 0.002, rank.host.network.run, rank.do, action
        )

    def carry(
        self, sender: "SimRank", receiver: "SimRank", action: Callable[..., None], *args: Any
    ) -> None:
        def arrive() -> None:
            if receiver.alive:
                receiver.do(action, *args)
            else:
                sender.do(sender.lost_a_peer)

        route = (sender.host.network.run, receiver.host.network.run, arrive)
        self._world.clock.after(self._world.random() * 0.01, *route)
