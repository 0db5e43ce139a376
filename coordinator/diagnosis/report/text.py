"""The evidence as text: each distinct stack once."""

import itertools
from collections.abc import Collection, Iterable

from ...model.text import group_ranks, name_ranks, printable, shorten
from .. import stacks
from ..evidence import AllEvidence, Evidence
from ..hangs.waits import Waits, main_wait
from ..hangs.wording import name_operation, tensors
from ..operations import Completion, Operation, Stack
from ..stacks import describe_frame

#: With the cause and the hints around them, these many lines fit a small terminal.
_SCREEN = 15
_WIDTH = 160
STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep"}
STATES |= {"T": "stopped", "t": "stopped by a debugger", "Z": "exited", "X": "exited"}


def _frames(stack: Stack, most: int) -> list[str]:
    """The innermost frames, and the user's own innermost if libraries would crowd it out."""
    shown = stacks.visible(stack)
    own = [f for f in shown if "-packages/" not in f.file and not stacks.is_standard(f)]
    if own and own[-1] not in shown[-most:]:
        return [
            describe_frame(own[-1]),
            "...",
            *map(describe_frame, shown[len(shown) - max(most - 2, 1) :]),
        ]
    return [describe_frame(frame) for frame in shown[-most:]]


def _last_operation(seen: Evidence) -> Operation | None:
    log = seen.log
    return (main_wait(log) or log.failed or next(reversed(log.recent), None)) if log else None


def _where(seen: Evidence) -> Stack:
    """A rank that shows no stack, or only ours, was last seen at its last operation."""
    if stacks.visible(seen.stack) or not (last := _last_operation(seen)):
        return seen.stack
    left_off = seen.view is None or (seen.log is not None and seen.log.failed is not None)
    return last.site if left_off else ()


def _shape(waits: Waits, seen: Evidence) -> tuple[object, ...]:
    """Equal for ranks that are shown together."""
    finished = seen.view is not None and seen.view.is_idle
    frames = tuple(frame[:3] for frame in stacks.visible(_where(seen)))
    return seen.is_halted, seen.is_gone, finished, waits.name(seen.rank), frames


def _heading(ranks: list[int], seen: Evidence, op: str | None) -> str:
    facts = [STATES.get(seen.state, f"state {seen.state}")]
    if seen.view and seen.view.is_idle:
        facts = ["idle"]
    elif op:
        facts = [f"waiting in {op}"]
    if len(ranks) == 1 and not seen.is_gone:
        facts += [f"{seen.cpu_seconds:.1f} s of CPU", f"{seen.memory >> 20} MiB"]
    from_log = _where(seen) and not stacks.visible(seen.stack) and _where(seen) != seen.stack
    return f"{name_ranks(ranks)} ({', '.join(facts)}){', last seen at' if from_log else ''}"


def _operation(seen: Evidence) -> list[str]:
    if not (seen.log and (entry := _last_operation(seen))):
        return []
    state = "last" if entry.outcome in (Completion.DONE, Completion.QUEUED) else "unfinished"
    what = f"{name_operation(entry, seen.log.communicator(entry))} {tensors(entry)}".rstrip()
    idle = entry.site and not _where(seen) and stacks.visible(entry.site)
    return [f"{state} operation: {what}{f' in {stacks.place(entry.site)}' if idle else ''}"]


def _children(seen: Evidence) -> list[str]:
    lines = []
    for child in stacks.busiest_first(seen.children)[:2]:
        lines.append(f"child {child.pid} ({child.name}, {STATES.get(child.state, child.state)})")
        shown = _frames(child.stack, 3) if len(lines) == 1 else []
        lines += [f"  {line}" for line in shown]
    return lines


def _details(seen: Evidence, output: int) -> list[str]:
    threads = list(seen.view.threads.items())[:2] if seen.view else []
    lines = [f"thread {name!r} is in {stacks.place(stack)}" for name, stack in threads]
    lines += _children(seen) + _operation(seen)
    if seen.progress:
        lines.append(f"last progress: {seen.progress}")
    written = [line for line in seen.output if line.strip()]
    return [*lines, *(f"last output: {line}" for line in written[-output:])]


def _describe_ranks(waits: Waits, ranks: list[int], frames: int, output: int) -> list[str]:
    seen = waits.evidence[ranks[0]]
    body = _frames(_where(seen), frames)
    if output:
        whose = f"rank {ranks[0]}'s " if len(ranks) > 1 else ""
        body += [line if line[0] == " " else f"{whose}{line}" for line in _details(seen, output)]
    lines = [_heading(ranks, seen, waits.name(seen.rank)), *(f"  {line}" for line in body)]
    return [shorten(printable(line), _WIDTH) for line in lines]


def _subsets(waits: Waits, first: Collection[int]) -> list[list[int]]:
    """The ranks that are shown together: those of `first`, and then the most common."""
    subsets = group_ranks(waits.evidence, lambda seen: (seen.rank in first, _shape(waits, seen)))
    return sorted(subsets.values(), key=lambda ranks: (ranks[0] not in first, -len(ranks)))


def _fitted(subsets: list[list[int]], blocks: Iterable[list[str]], room: int) -> list[str]:
    lines: list[str] = []
    for index, block in enumerate(blocks):
        if lines and len(lines) + len(block) >= room:
            rest = [rank for ranks in subsets[index:] for rank in ranks]
            return [*lines, f"not shown: the stacks of {name_ranks(rest)}"]
        lines += block
    return lines


def describe_stacks(evidence: AllEvidence, culprits: Collection[int]) -> list[str]:
    """Each distinct stack once, the culprits' first, in the space of a screen."""
    blamed, waits = set(culprits), Waits(evidence)

    def block(index: int, ranks: list[int]) -> list[str]:
        frames, output = (5, 2) if ranks[0] in blamed else (3, 0 if blamed or index else 1)
        return _describe_ranks(waits, ranks, frames, output)

    subsets = _subsets(waits, blamed)
    return _fitted(subsets, itertools.starmap(block, enumerate(subsets)), _SCREEN)


def describe_notes(evidence: AllEvidence) -> list[str]:
    notes = dict.fromkeys(note for seen in evidence.values() for note in seen.notes)
    return [f"note: {printable(note)}" for note in notes]


def describe_live_stacks(waits: Waits, first: Collection[int], room: int | None) -> list[str]:
    """For a group that goes on: as much of each stack as fits in `room` lines."""
    subsets = _subsets(waits, set(first))
    for frames, output in ((12, 3), (6, 2), (3, 1)):
        blocks = [_describe_ranks(waits, ranks, frames, output) for ranks in subsets[:room]]
        if room is None or sum(map(len, blocks)) <= room:
            return [line for block in blocks for line in block]
    assert room is not None
    return _fitted(subsets, (block[: room - 1] for block in blocks), room)
