"""Who is in the group, and what is known of each rank and host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..diagnosis.blame import Stage, from_silence
from ..diagnosis.evidence import Verdict
from ..diagnosis.operations import WaitTotals
from ..model.status import RankStatus


class Members:
    def __init__(self, world_size: int) -> None:
        self.everyone = tuple(range(world_size))
        self.host_names: list[str] = []
        self.host_ranks: list[tuple[int, ...]] = []
        #: By host, where a scheduler started it: its number as a node.
        self.nodes: dict[int, int] = {}
        self.host_index: dict[int, int] = {}
        self.hosts: dict[int, str] = {}
        #: The hosts that can still be spoken to, and when each was last heard.
        self.heard: dict[int, float] = {}
        self.pids: dict[int, int] = {}
        self.progress: dict[int, str] = {}
        #: Ranks that have ended as they should, in the order they did.
        self.left: dict[int, None] = {}
        #: The ranks whose process is ours, and has not exited after leaving.
        self.unexited: set[int] = set()
        #: By phase and then rank: what the rank returned, and the seconds it took.
        self.results: dict[str, Mapping[int, Any]] = {}
        self.seconds: dict[str, dict[int, float]] = {}
        self.waited: dict[int, float] = {}
        self._all_reduces: dict[int, tuple[int, int]] = {}

    def place(self, now: float, hosts: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        for index, (name, ranks) in enumerate(hosts):
            self.host_names.append(name)
            self.host_ranks.append(ranks)
            self.host_index.update(dict.fromkeys(ranks, index))
            self.hosts.update(dict.fromkeys(ranks, name))
            self.heard[index] = now

    def hear(self, now: float, host: int) -> None:
        if host in self.heard:
            self.heard[host] = now

    def note(self, totals: Mapping[int, WaitTotals]) -> None:
        for rank, each in totals.items():
            self.waited[rank] = max(each.seconds, self.waited.get(rank, 0.0))
            if any(each.all_reduces):
                self._all_reduces[rank] = each.all_reduces

    def all_reduce_share(self) -> float | None:
        """Of torch's all-reduces, on the fast path. Safe from another thread."""
        counts = list(self._all_reduces.values())
        return sum(fast for _, fast in counts) / sum(map(sum, counts)) if counts else None

    def unreachable(self, host: int, stage: Stage, why: str) -> Verdict:
        """The verdict on a host that no longer answers."""
        name, ranks = self.host_names[host], self.host_ranks[host]
        return from_silence(name, self.nodes.get(host), ranks, stage, why)

    def hosts_of(self, ranks: Iterable[int] | None = None) -> tuple[int, ...]:
        if ranks is None:
            return tuple(self.heard)
        return tuple(sorted({self.host_index[rank] for rank in ranks} & self.heard.keys()))

    def statuses(self) -> tuple[RankStatus, ...]:
        """Safe from another thread: it iterates only over copies."""
        seconds, devices = dict(self.seconds), self.results.get("device", {})
        statuses = []
        for rank in self.everyone:
            known = self.hosts.get(rank), self.pids.get(rank), self.progress.get(rank)
            timings = {phase: took[rank] for phase, took in seconds.items() if rank in took}
            device = devices.get(rank) or {}
            facts = device.get("device"), device.get("free_memory")
            statuses.append(RankStatus(rank, *known, *facts, timings, self.waited.get(rank, 0.0)))
        return tuple(statuses)
