"""Who is in the group, and what is known of each rank and host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..model.status import RankStatus
from ..model.text import shorten


class Members:
    def __init__(self, world_size: int) -> None:
        self.everyone = tuple(range(world_size))
        self.host_names: list[str] = []
        self.host_ranks: list[tuple[int, ...]] = []
        self.host_of: dict[int, int] = {}
        #: The hosts that can still be spoken to, and when each was last heard.
        self.heard: dict[int, float] = {}
        self.pids: dict[int, int] = {}
        self.progress: dict[int, str] = {}
        #: Ranks that have ended as they should, in the order they did.
        self.left: dict[int, None] = {}
        #: By phase and then rank: what the rank returned, and the seconds it took.
        self.results: dict[str, Mapping[int, Any]] = {}
        self.seconds: dict[str, dict[int, float]] = {}

    def slot(self, now: float, hosts: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        for index, (name, ranks) in enumerate(hosts):
            self.host_names.append(name)
            self.host_ranks.append(ranks)
            self.host_of.update(dict.fromkeys(ranks, index))
            self.heard[index] = now

    def hear(self, now: float, host: int) -> None:
        if host in self.heard:
            self.heard[host] = now

    def hosts_of(self, ranks: Iterable[int] | None = None) -> tuple[int, ...]:
        if ranks is None:
            return tuple(self.heard)
        return tuple(sorted({self.host_of[rank] for rank in ranks} & self.heard.keys()))

    def host_name(self, rank: int) -> str | None:
        return self.host_names[self.host_of[rank]] if rank in self.host_of else None

    def names(self, ranks: Iterable[int]) -> str:
        return shorten(", ".join(dict.fromkeys(filter(None, map(self.host_name, ranks)))), 80)

    def statuses(self) -> tuple[RankStatus, ...]:
        """Safe from another thread: it iterates only over copies."""
        seconds, devices = dict(self.seconds), self.results.get("device", {})
        return tuple(
            RankStatus(
                rank,
                self.host_name(rank),
                self.pids.get(rank),
                self.progress.get(rank),
                (devices.get(rank) or {}).get("device"),
                (devices.get(rank) or {}).get("free_memory"),
                {phase: took[rank] for phase, took in seconds.items() if rank in took},
            )
            for rank in self.everyone
        )
