"""The evidence as text for a person, and as data for a program."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ...model.errors import REPORT_FORMAT
from ...model.text import group_ranks, name_ranks, printable, shorten
from .. import stacks
from ..evidence import Collective, Evidence, Frame, RankView, Stack
from ..hangs.mismatch import tensors
from ..hangs.waits import name_collective, pending
from ..hangs.wording import describe

#: With the cause and the hints around them, these many lines fit a small terminal.
_SCREEN = 15
_WIDTH = 160
_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "in uninterruptible sleep",
    "T": "stopped",
    "t": "stopped by a debugger",
    "Z": "exited",
    "X": "exited",
}


def _frame(frame: Frame) -> str:
    file = frame.file.rpartition("-packages/")[2]
    if stacks.is_standard(frame):
        file = file.rpartition("/python3")[2].partition("/")[2] or file
    file = file if len(file) <= 70 else f"...{file[-67:]}"
    source = f": {frame.source}" if frame.source and not stacks.is_c10d(frame) else ""
    return f"{file}:{frame.line} in {frame.function}{source}"


def _frames(stack: Stack, most: int) -> list[str]:
    """The innermost frames, and the user's own innermost if libraries would crowd it out."""
    shown = stacks.visible(stack)
    own = [f for f in shown if "-packages/" not in f.file and not stacks.is_standard(f)]
    if own and own[-1] not in shown[-most:]:
        return [_frame(own[-1]), "...", *map(_frame, shown[len(shown) - max(most - 2, 1) :])]
    return [_frame(frame) for frame in shown[-most:]]


def _shape(seen: Evidence) -> tuple[object, ...]:
    """Equal for ranks that are shown together."""
    finished = seen.view is not None and seen.view.step is None
    frames = tuple(frame[:3] for frame in stacks.visible(seen.stack))
    return stacks.is_halted(seen), stacks.is_gone(seen), finished, stacks.waits_in(seen), frames


def _heading(ranks: list[int], seen: Evidence) -> str:
    facts = [_STATES.get(seen.state, f"state {seen.state}")]
    if seen.view and seen.view.step is None:
        facts = ["idle"]
    elif op := stacks.waits_in(seen):
        facts = [f"waiting in {op}"]
    if len(ranks) == 1 and not stacks.is_gone(seen):
        facts += [f"{seen.cpu_seconds:.1f} s of CPU", f"{seen.memory >> 20} MiB"]
    return f"{name_ranks(ranks)} ({', '.join(facts)})"


def _collective(entry: Collective, seen: Evidence) -> str:
    state = "last collective" if entry.done else "unfinished collective"
    return f"{state}: {entry.op} {name_collective(entry, seen.view)} {tensors(entry)}".rstrip()


def _details(seen: Evidence, output: int) -> list[str]:
    lines = []
    if seen.view:
        for name, stack in list(seen.view.threads.items())[:2]:
            lines.append(f"thread {name!r} is in {stacks.place(stack)}")
        lines += [_collective(e, seen) for e in pending(seen)[:1] or seen.view.collectives[-1:]]
    if seen.progress:
        lines.append(f"last progress: {seen.progress}")
    written = [line for line in seen.output if line.strip()]
    return [*lines, *(f"last output: {line}" for line in written[-output:])]


def _describe_ranks(ranks: list[int], seen: Evidence, frames: int, output: int) -> list[str]:
    body = _frames(seen.stack, frames)
    if output:
        whose = f"rank {ranks[0]}'s " if len(ranks) > 1 else ""
        body += [f"{whose}{line}" for line in _details(seen, output)]
    lines = [_heading(ranks, seen), *(f"  {line}" for line in body)]
    return [shorten(printable(line), _WIDTH) for line in lines]


def describe_stacks(evidence: Mapping[int, Evidence], culprits: Collection[int]) -> list[str]:
    """Each distinct stack once, the culprits' first, in the space of a screen."""
    blamed = set(culprits)
    subsets = group_ranks(evidence, lambda seen: (seen.rank in blamed, _shape(seen))).values()
    ordered = sorted(subsets, key=lambda ranks: (ranks[0] not in blamed, -len(ranks)))
    lines: list[str] = []
    for index, ranks in enumerate(ordered):
        frames, output = (5, 2) if ranks[0] in blamed else (3, 0 if blamed or index else 1)
        block = _describe_ranks(ranks, evidence[ranks[0]], frames, output)
        if lines and len(lines) + len(block) >= _SCREEN:
            rest = [rank for ranks in ordered[index:] for rank in ranks]
            return [*lines, f"the stacks of {name_ranks(rest)} are in to_dict()"]
        lines += block
    return lines


def _stack_to_list(stack: Stack) -> list[dict[str, Any]]:
    return [frame._asdict() for frame in stacks.visible(stack)]


def _collective_to_dict(entry: Collective, view: RankView) -> dict[str, Any]:
    communicator = view.communicators.get(entry.group)
    return {
        "group": communicator.label if communicator else None,
        "communicator": entry.group,
        "sequence": entry.sequence,
        "op": entry.op,
        "sizes": [list(size) for size in entry.sizes],
        "dtypes": list(entry.dtypes),
        "done": entry.done,
    }


def _rank_to_dict(seen: Evidence) -> dict[str, Any]:
    view = seen.view or RankView(None, (), {}, False, {}, ())
    error = view.unwinding
    return {
        "rank": seen.rank,
        "state": _STATES.get(seen.state, seen.state),
        "answered": seen.view is not None,
        "cpu_seconds": seen.cpu_seconds,
        "memory": seen.memory,
        "waiting_in": stacks.waits_in(seen),
        "stack": _stack_to_list(seen.stack),
        "threads": {name: _stack_to_list(stack) for name, stack in view.threads.items()},
        "collectives": [_collective_to_dict(entry, view) for entry in view.collectives],
        "handling": error and f"{error.type}: {error.message}",
        "progress": seen.progress,
        "output": list(seen.output),
        "notes": list(seen.notes),
    }


def evidence_to_dict(evidence: Mapping[int, Evidence]) -> list[dict[str, Any]]:
    """JSON-ready data, one item for each rank, in order."""
    return [_rank_to_dict(evidence[rank]) for rank in sorted(evidence)]


@dataclass(frozen=True, repr=False)
class Inspection:
    """What every rank of a live group was doing at one moment."""

    _evidence: Mapping[int, Evidence]

    def __repr__(self) -> str:
        return f"<Inspection of {name_ranks(self._evidence)}>"

    def __str__(self) -> str:
        evidence = self._evidence
        lines = []
        for ranks in group_ranks(evidence, _shape).values():
            lines += _describe_ranks(ranks, evidence[ranks[0]], 12, 3)
        notes = dict.fromkeys(note for seen in evidence.values() for note in seen.notes)
        lines += [f"note: {printable(note)}" for note in notes]
        return "\n".join([describe(evidence, evidence), *(f"  {line}" for line in lines)])

    def to_dict(self) -> dict[str, Any]:
        """All of it as JSON-ready data."""
        evidence = evidence_to_dict(self._evidence)
        return {"format": REPORT_FORMAT, "text": str(self), "evidence": evidence}
