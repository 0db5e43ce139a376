"""Finds one collective that its members entered differently."""

import math
import re
import signal
from collections.abc import Collection, Mapping

from . import stacks
from .errors import FailureKind
from .evidence import LAUNCHES, Collective, Evidence, Verdict
from .messages import Exited
from .text import group_ranks, minority, name_ranks, printable
from .waits import name_collective
from .wording import clauses, conjugate, describe_handling

_SIZE_ABORT = re.compile(r"op\.preamble\.length <= op\.nbytes\.? *(?:(\d+) vs (\d+))?")
_VARIANT = re.compile(r"_|base|coalesced|single|into|tensor|oop")
#: Operations whose input is equally large on every rank.
_EVEN = frozenset({"allreduce", "broadcast", "reduce", "allgather"})
_ITEM_BYTES = {
    **dict.fromkeys(("Bool", "Byte", "Char"), 1),
    **dict.fromkeys(("BFloat16", "Half", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long"), 8),
}
_SAME_ORDER = "Every member of a group must enter the same collectives in the same order."
_SAME_SIZE = "Both sides of a transfer, and all members of a collective, must agree on its size."

#: The members' records of one collective, by rank.
Meeting = dict[int, Collective]


def _family(entry: Collective) -> str:
    """Equal for spellings of one operation. Empty for a batch, which may hold anything."""
    return _VARIANT.sub("", entry.op)


def _bytes(entry: Collective) -> int | None:
    """None where sizes may differ between ranks, or are unknown."""
    if _family(entry) not in _EVEN or not entry.sizes or not set(entry.dtypes) <= set(_ITEM_BYTES):
        return None
    if _family(entry) == "allgather" and not entry.group.startswith("gloo"):
        return None
    pairs = zip(entry.sizes, entry.dtypes, strict=False)
    return sum(math.prod(size) * _ITEM_BYTES[dtype] for size, dtype in pairs)


def tensors(entry: Collective) -> str:
    """`Float[4, 8]`."""
    shown = [f"{d}{list(size)}" for size, d in zip(entry.sizes, entry.dtypes, strict=False)]
    return " ".join(shown[:3]) + (" ..." if len(shown) > 3 else "")


def _meetings(evidence: Mapping[int, Evidence]) -> list[Meeting]:
    """In order of sequence number, since the first difference causes the later ones."""
    found: dict[tuple[int, str], Meeting] = {}
    for rank, seen in evidence.items():
        if seen.inside:
            for entry in seen.inside.collectives:
                if entry.group in seen.inside.communicators:
                    found.setdefault((entry.sequence, entry.group), {})[rank] = entry
    return [found[key] for key in sorted(found)]


def _name(meeting: Meeting, evidence: Mapping[int, Evidence]) -> str:
    rank, entry = next(iter(meeting.items()))
    return printable(name_collective(entry, evidence[rank].inside))


def _members(meeting: Meeting, evidence: Mapping[int, Evidence]) -> set[int]:
    rank, entry = next(iter(meeting.items()))
    inside = evidence[rank].inside
    return set(inside.communicators[entry.group].members) if inside else set()


def _sizes_differ(meeting: Meeting) -> bool:
    sizes = set(map(_bytes, meeting.values()))
    return len(sizes) > 1 and None not in sizes


def _size_summary(meeting: Meeting, evidence: Mapping[int, Evidence]) -> str:
    op = next(iter(meeting.values())).op
    sides = clauses({rank: f"gives {tensors(entry)}" for rank, entry in meeting.items()})
    return f"sizes differ in {op} {_name(meeting, evidence)}: {sides}"


def _odd_ones(
    camps: list[list[int]], meeting: Meeting, evidence: Mapping[int, Evidence]
) -> tuple[int, ...]:
    """The minority, unless the members yet to come could turn it into the majority."""
    *_, second, largest = sorted(map(len, camps))
    to_come = len(_members(meeting, evidence)) - len(meeting)
    return minority(camps) if second + to_come < largest else ()


def _entered(entry: Collective, seen: Evidence) -> str:
    """The name that the user called it by: gloo records reduce_scatter as all_reduce."""
    op = stacks.waits_in(seen)
    is_last = seen.inside is not None and seen.inside.collectives[-1] == entry
    return op if op and op in stacks.COLLECTIVES and is_last else entry.op


def _numbered_alike_on_nccl(meeting: Meeting, evidence: Mapping[int, Evidence]) -> bool:
    """Replays of CUDA graphs take no numbers, so ranks that use them may count differently."""
    key = next(iter(meeting.values())).group
    insides = filter(None, (evidence[rank].inside for rank in meeting))
    return key.startswith("nccl") and all(key + LAUNCHES not in i.communicators for i in insides)


def find_clash(evidence: Mapping[int, Evidence], among: Collection[int]) -> Verdict | None:
    """A collective that ranks in `among` have entered, differently, and none of them has left."""
    for everyone in _meetings(evidence):
        meeting = {r: entry for r, entry in everyone.items() if r in among and not entry.done}
        if meeting and _numbered_alike_on_nccl(everyone, evidence):
            meeting = everyone  # A rank may get through the wrong collective, with wrong data.
        camps = group_ranks(meeting, _family)
        if len(camps) > 1 and "" not in camps:
            # Ranks that have just come, or are through as a broadcast allows, show the odd side.
            meeting = {r: entry for r, entry in everyone.items() if _family(entry)}
            camps = group_ranks(meeting, _family)
            ops = {r: f"calls {_entered(entry, evidence[r])}" for r, entry in meeting.items()}
            summary = f"{clauses(ops)}, as collective {_name(meeting, evidence)}"
            culprits = _odd_ones(list(camps.values()), meeting, evidence)
            details = tuple(describe_handling(evidence, meeting))
            return Verdict(FailureKind.DEADLOCK, culprits, summary, details, (_SAME_ORDER,))
        if _sizes_differ(meeting):
            meeting = everyone if _sizes_differ(everyone) else meeting
            culprits = _odd_ones(list(group_ranks(meeting, _bytes).values()), meeting, evidence)
            summary = _size_summary(meeting, evidence)
            return Verdict(FailureKind.MISMATCH, culprits, summary, hints=(_SAME_SIZE,))
    return None


def is_size_abort(exit: Exited) -> bool:
    """Whether gloo ended this rank for receiving more bytes than it had room for."""
    return exit.status in (-signal.SIGABRT, None) and any(map(_SIZE_ABORT.search, exit.output))


def _fatal_meeting(
    evidence: Mapping[int, Evidence], dead: Collection[int], received: int
) -> Meeting | None:
    """The survivors' records of the collective in which `dead` were sent too much."""
    shared = [m for m in _meetings(evidence) if not _members(m, evidence).isdisjoint(dead)]
    if uneven := next(filter(_sizes_differ, shared), None):
        return uneven
    # The survivors agree, so nothing marks the collective. Accept only an obvious one, and none
    # if an unrecorded send could have done it.
    insides = [seen.inside for seen in evidence.values() if seen.inside]
    used = (communicator for inside in insides for communicator in inside.communicators.values())
    if any(each.p2p and not set(each.members).isdisjoint(dead) for each in used):
        return None
    lasts = {entry for inside in insides for entry in inside.collectives[-1:]}
    candidates = [meeting for meeting in shared if set(meeting.values()) <= lasts]
    large = [m for m in candidates if all((_bytes(e) or 0) >= received for e in m.values())]
    return large[0] if len(large) == 1 else None


def _size_culprits(meeting: Meeting, dead: Collection[int], members: set[int]) -> tuple[int, ...]:
    camps = sorted(group_ranks(meeting, lambda entry: _bytes(entry) or 0).items())
    known = [ranks for _, ranks in camps]
    # A rank that was sent too much has less than the largest tensor.
    if len(known) == 1:
        sides = [sorted(members.intersection(dead)), *known]
    elif len(known) == 2:
        sides = [[*known[0], *members.intersection(dead)], known[1]]
    else:
        sides = known
    *_, second, largest = sorted(map(len, sides))
    unknown = len(members) - sum(map(len, sides))
    return minority(sides) if second + unknown < largest else ()


def size_mismatch(exits: Mapping[int, Exited], evidence: Mapping[int, Evidence]) -> Verdict | None:
    """Explains gloo's abort on unequal sizes. The rank that died is only the one that noticed."""
    dead = {rank: "\n".join(exit.output) for rank, exit in exits.items() if is_size_abort(exit)}
    if not dead:
        return None
    match = _SIZE_ABORT.search(dead[min(dead)])
    received, room = match.groups() if match else (None, None)
    amounts = f": a piece of {received} bytes came where {room} fit" if received else ""
    aborted = f"gloo aborted {name_ranks(dead)} (SIGABRT) on receiving too much{amounts}"
    survivors = {rank: seen for rank, seen in evidence.items() if rank not in dead}
    meeting = _fatal_meeting(survivors, dead, int(received or 1))
    if meeting is None:
        summary = f"sizes differ between sender and receiver; {aborted}"
        return Verdict(FailureKind.MISMATCH, (), summary, hints=(_SAME_SIZE,))
    culprits = _size_culprits(meeting, dead, _members(meeting, survivors))
    summary = _size_summary(meeting, survivors)
    if not _sizes_differ(meeting):
        summary += f", {conjugate(dead, 'gives less')}"
    return Verdict(FailureKind.MISMATCH, culprits, summary, (aborted,), (_SAME_SIZE,))
