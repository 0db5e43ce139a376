"""Which nodes have joined, when they are enough, and the number that each one gets. No I/O."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ...model.text import printable, ranges, shorten
from .messages import Join

#: A node that has not answered a ping after this long is not waited for, if others can do without.
ANSWER_LIMIT = 1.0
_MOST_REFUSALS = 5


class NodeCount(NamedTuple):
    """With the coordinating node."""

    least: int
    most: int
    #: Once there are `least`, how long after the latest arrival to wait for more.
    last_call: float = 0.0


@dataclass(eq=False)
class RosterEntry:
    """A node other than the coordinating one, which is node 0."""

    join: Join
    #: Its number in the latest group. None for one that has not been in it.
    seat: int | None = None
    #: Pings that it has not answered. One that is frozen or cut off keeps its connection a while.
    unanswered: int = 0
    #: The signal for which it leaves, once its groups have ended.
    leaving: int | None = None
    #: The failures that its ranks have caused. A spare with fewer takes its place.
    failures: int = 0

    @property
    def number(self) -> int | None:
        return self.join.node_rank or self.seat

    @property
    def host(self) -> str:
        return printable(shorten(self.join.host, 100))

    def __str__(self) -> str:
        return self.host if self.number is None else f"node {self.number} ({self.host})"


def _by_name(member: RosterEntry) -> list[str]:
    """`gpu9` comes before `gpu10`."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", member.host)]


M = TypeVar("M", bound=RosterEntry)


class Roster(Generic[M]):
    def __init__(self, count: NodeCount, takes_tasks: bool, slurm_names: Sequence[str]) -> None:
        self.count, self._takes_tasks, self._slurm_names = count, takes_tasks, slurm_names
        #: In order of arrival.
        self.members: list[M] = []
        self.arrived_at = 0.0
        #: By seat, the hosts of the latest group.
        self._last: dict[int, str] = {}
        self._refusals: list[str] = []
        #: The same two facts for the coordinating node, which goes on coordinating without ranks.
        self.own_failures, self.own_is_seated = 0, True

    @property
    def present(self) -> list[M]:
        """Those that can be in the next group. One that is leaving still answers for a moment."""
        return [member for member in self.members if not (member.unanswered or member.leaving)]

    def objection(self, join: Join) -> str | None:
        least, most, _ = self.count
        if join.task is not None and not self._takes_tasks:
            return "it runs a script, and the coordinating node does not; use `coordinator join`"
        if join.sizes not in (None, (least, most)):
            theirs = ":".join(map(str, dict.fromkeys(join.sizes or ())))
            ours = ":".join(map(str, dict.fromkeys((least, most))))
            return f"its --nnodes is {theirs}, and the coordinating node's is {ours}"
        if (join.node_rank or 0) >= most:
            return f"its --node-rank is {join.node_rank}, and the job has {most} nodes"
        return None

    def note_refusal(self, text: str) -> bool:
        """Whether it is news. Strangers can't make the list long."""
        if is_new := text not in self._refusals and len(self._refusals) < _MOST_REFUSALS:
            self._refusals.append(text)
        return is_new

    def rivals(self, member: M) -> list[M]:
        """The others that claim its number."""
        claim, others = member.join.node_rank, (each for each in self.members if each is not member)
        return [each for each in others if claim and each.join.node_rank == claim]

    def ready_at(self, began: float) -> float | None:
        """When a group can start with the nodes that are here, if at all."""
        here = len(self.present) + 1
        if here < self.count.least:
            return None
        if here >= (len(self._last) + 1 if self._last else self.count.most):
            return began + (ANSWER_LIMIT if here <= len(self.members) else 0)
        return max(began, self.arrived_at) + self.count.last_call

    def seat(self) -> list[M]:
        """The nodes of the next group, in order. They keep their numbers across restarts.

        One that stands in for the coordinating node comes first, under a number beyond the rest.
        """
        most = self.count.most
        ranked = sorted(self.present, key=lambda n: (n.failures, not n.join.node_rank, not n.seat))
        # The one that stood in for this node does so again, rather than move the others.
        ranked[:most] = sorted(ranked[:most], key=lambda each: (each.failures, each.seat == most))
        chosen, taken = ranked[: most - 1], dict[int, M]()
        # Rank 0 often keeps its checkpoints on its own disk, so this node is forgiven one failure.
        spare = ranked[most - 1 : most]
        stand_in = [each for each in spare if each.failures < self.own_failures - 1]
        self.own_is_seated = not stand_in
        for member in chosen:
            if member.number and member.number < most:
                taken.setdefault(member.number, member)
        placed = set(taken.values())
        rest = (member for member in chosen if member not in placed)
        free = itertools.filterfalse(set(taken).__contains__, itertools.count(1))
        taken |= zip(free, sorted(rest, key=_by_name), strict=False)
        seats = {taken[number]: seat for seat, number in enumerate(sorted(taken), 1)}
        self._last = {seat: member.host for member, seat in seats.items()}
        seats = dict.fromkeys(stand_in, most) | seats
        for member in self.members:
            member.seat = seats.get(member)
        return list(seats)

    def describe_missing(self) -> str:
        """Such as `node 2`, or `1 more of 4 nodes`."""
        present, most = self.present, self.count.most
        here = {member.join.slurm_name for member in present}
        named = [name for name in self._slurm_names if name not in here]
        if named and len(named) + len(present) + 1 == most:
            return shorten(printable(", ".join(named)))
        vacant = sorted(set(range(1, most)) - {member.number for member in present})
        if len(vacant) + len(present) + 1 != most:
            return f"{most - len(present) - 1} more of {most} nodes"
        were = ", ".join(self._last[number] for number in vacant if number in self._last)
        return f"node{'s' * (len(vacant) > 1)} {ranges(vacant)}" + (were and f" ({shorten(were)})")

    def describe_others(self, own_host: str) -> list[str]:
        """Lines on who has joined, who is silent, and who was turned away."""
        joined = [f"node 0 ({printable(own_host)})", *map(str, self.present)]
        silent = ", ".join(str(member) for member in self.members if member.unanswered)
        lines = [f"joined: {shorten(', '.join(joined))}"]
        lines += [f"joined, and now silent: {shorten(silent)}"] if silent else []
        return [*lines, *self._refusals]
