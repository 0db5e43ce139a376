"""The live picture of a group, as text and as data."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ...model.errors import REPORT_FORMAT
from ...model.text import name_ranks, printable, shorten
from ..evidence import AllEvidence
from ..hangs.waits import Wait, Waits
from ..hangs.wording import conjugate, describe, doing, name_operation
from .activity import Activity, duration
from .data import evidence_to_dict
from .operation_trace import operation_trace
from .text import describe_live_stacks, describe_notes

#: With a prompt below it, this fits a terminal of 24 lines.
_SCREEN = 23
#: Of waits, stragglers and notes each, on one screen.
_FEW = 3
_LASTING = 1.0
#: By the group's state: what a rank that gives no evidence is doing.
_UNSEEN = {"starting": "is starting", "failed": "was stopped", "closed": "has ended"}


class _SharedWait(NamedTuple):
    ranks: list[int]
    wait: Wait
    awaited: frozenset[int]
    #: Of the rank that came first.
    seconds: float

    @property
    def operation(self) -> str:
        return printable(name_operation(self.wait.operation, self.wait.used))

    def describe(self) -> str:
        whom = f" for {name_ranks(self.awaited)}" if self.awaited else ""
        how = f"has waited {duration(self.seconds)}{whom} in {self.operation}"
        return conjugate(self.ranks, how)

    def to_dict(self) -> dict[str, Any]:
        return {
            "ranks": self.ranks,
            "awaited": sorted(self.awaited),
            "op": self.wait.operation.op,
            "operation": self.operation,
            "seconds": self.seconds,
            "text": self.describe(),
        }


class Inspection:
    """What every rank of a live group was doing at one moment. `str()` gives it as text."""

    def __init__(self, evidence: AllEvidence, activity: Activity) -> None:
        self._evidence, self._activity = evidence, activity

    @property
    def stragglers(self) -> tuple[int, ...]:
        """The ranks that have lately been last at their collectives, time after time."""
        return tuple(each.rank for each in self._activity.stragglers)

    @property
    def straggler_costs(self) -> dict[int, float]:
        """For each straggler, the share of their time that the others spend waiting for it."""
        return {each.rank: each.share for each in self._activity.stragglers}

    def __repr__(self) -> str:
        return f"<Inspection of {name_ranks(self._evidence)}>"

    def __str__(self) -> str:
        return self._text(whole=True)

    def to_dict(self) -> dict[str, Any]:
        """All of it as JSON-ready data."""
        return self._overview() | {"text": str(self), "evidence": evidence_to_dict(self._evidence)}

    def _on_standby(self) -> "Inspection":
        return Inspection(self._evidence, self._activity._replace(standby=True))

    def _render(self, form: str) -> bytes:
        """For another process."""
        trace = form == "trace" and operation_trace(self._evidence, self._activity)
        return json.dumps(trace or self.to_dict()).encode()

    def _overview(self) -> dict[str, Any]:
        """Without the evidence, which is most of the bytes."""
        activity = self._activity
        costs = [
            {"rank": s.rank, "seconds": s.cost, "window": s.window, "text": s.describe()}
            for s in activity.stragglers
        ]
        return {
            "format": REPORT_FORMAT,
            **activity._replace(note=activity.note or self._holdup()).summary(),
            "screen": self._text(whole=False),
            "awaited": sorted(self._awaited),
            "waits": [each.to_dict() for each in self._shared_waits],
            "stragglers": list(self.stragglers),
            "straggler_costs": costs,
            "all_reduce_share": activity.all_reduce_share,
            "ranks": list(map(self._row, range(activity.size))),
        }

    def _holdup(self) -> str:
        """Somebody is awaited at every moment, so only a wait that lasts counts."""
        lasts = any(each.seconds >= _LASTING for each in self._shared_waits)
        return f"waiting for {name_ranks(self._awaited)}" if lasts and self._awaited else ""

    def _row(self, rank: int) -> dict[str, Any]:
        activity, seen = self._activity, self._evidence.get(rank)
        output = seen and next(filter(str.strip, reversed(seen.output)), None)
        return {
            "rank": rank,
            "host": activity.hosts.get(rank),
            "pid": activity.pids.get(rank),
            "doing": doing(self._waits, rank)
            if seen
            else _UNSEEN.get(activity.state, "is not seen"),
            "memory": seen and seen.memory,
            "waited": activity.waited.get(rank) if seen else None,
            "recorded": seen and seen.log is not None,
            "last_output": output and printable(output),
        }

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self._evidence)

    @cached_property
    def _shared_waits(self) -> list[_SharedWait]:
        """The longest first."""
        found: dict[object, _SharedWait] = {}
        for rank, seen in sorted(self._evidence.items()):
            if seen.log and (wait := self._waits.of(rank)):
                seconds = max(seen.log.read_at - wait.operation.issued, 0)
                key = wait.need, name_operation(wait.operation, wait.used)
                if (known := found.get(key)) is None:
                    awaited = self._waits.suspects(wait.need) if wait.need else frozenset()
                    known = _SharedWait([], wait, awaited, seconds)
                known.ranks.append(rank)
                found[key] = known._replace(seconds=max(known.seconds, seconds))
        return sorted(found.values(), key=lambda each: -each.seconds)

    @cached_property
    def _awaited(self) -> set[int]:
        """Those at the end of the chains of waits; in a cycle, all that are waited for."""
        awaited: set[int] = set().union(*(each.awaited for each in self._shared_waits))
        return {rank for rank in awaited if not self._waits.of(rank)} or awaited

    def _text(self, *, whole: bool) -> str:
        activity, evidence, few = self._activity, self._evidence, None if whole else _FEW
        hosts = len(set(activity.agents.values()))
        where = f" on {hosts} hosts" if hosts > 1 else ""
        size = f"{activity.size} rank{'s' * (activity.size != 1)}"
        head = [describe(self._waits, evidence)] if evidence else []
        head += [f"group {activity.group}, {size}{where}: {activity.doing}"]
        head += [activity.note] if activity.note else []
        head += [each.describe() for each in self._shared_waits[:few]]
        head += [s.describe() for s in sorted(activity.stragglers, key=lambda s: -s.share)[:few]]
        foot = [
            *self._unseen(),
            *self._memory(),
            *self._fast_path(),
            *describe_notes(evidence)[:few],
        ]
        room = None if whole else _SCREEN - len(head) - len(foot)
        body = describe_live_stacks(self._waits, self._awaited or self.stragglers, room)
        return "\n  ".join(shorten(printable(line)) for line in (*head, *body, *foot))

    def _unseen(self) -> Iterator[str]:
        activity = self._activity
        if blind := [rank for rank, seen in self._evidence.items() if seen.view and not seen.log]:
            yield f"the operations of {name_ranks(blind)} are not recorded"
        missing = activity.pids.keys() - self._evidence.keys()
        if missing and activity.state not in ("failed", "closed"):
            hosts = ", ".join(sorted({activity.hosts[rank] for rank in missing}))
            yield f"no answer from the agent of {name_ranks(missing)}, on {shorten(hosts, 60)}"

    def _fast_path(self) -> Iterator[str]:
        if (share := self._activity.all_reduce_share) is not None:
            yield f"{share:.1%} of torch's all-reduces took the fast path"

    def _memory(self) -> Iterator[str]:
        sizes = {rank: seen.memory >> 20 for rank, seen in self._evidence.items() if seen.memory}
        if len(sizes) > 1:
            least, most = min(sizes.values()), max(sizes, key=sizes.__getitem__)
            spread = f" to {sizes[most]} MiB (rank {most})" if sizes[most] > least else " MiB"
            yield f"memory of a rank: {least}{spread}"
