"""The evidence as text: each distinct stack once."""

from collections.abc import Collection

from ...model.text import group_ranks, name_ranks, printable, shorten
from .. import stacks
from ..evidence import AllEvidence, Collective, Evidence, Frame, Stack
from ..hangs.mismatch import tensors
from ..hangs.waits import name_collective, pending
from ..hangs.wording import describe

#: With the cause and the hints around them, these many lines fit a small terminal.
_SCREEN = 15
_WIDTH = 160
STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep"}
STATES |= {"T": "stopped", "t": "stopped by a debugger", "Z": "exited", "X": "exited"}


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
    facts = [STATES.get(seen.state, f"state {seen.state}")]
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


def describe_stacks(evidence: AllEvidence, culprits: Collection[int]) -> list[str]:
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


def describe_all(evidence: AllEvidence) -> str:
    """For a live group: no rank is a culprit, and the text may be longer than a screen."""
    lines = []
    for ranks in group_ranks(evidence, _shape).values():
        lines += _describe_ranks(ranks, evidence[ranks[0]], 12, 3)
    notes = dict.fromkeys(note for seen in evidence.values() for note in seen.notes)
    lines += [f"note: {printable(note)}" for note in notes]
    return "\n".join([describe(evidence, evidence), *(f"  {line}" for line in lines)])
