"""Finds one collective that its members entered differently."""

import math
import re
import signal
from collections.abc import Collection, Mapping

from ...model.errors import FailureKind
from ...model.text import group_ranks, minority, name_ranks, printable
from .. import stacks
from ..evidence import LAUNCHES, AllEvidence, Collective, Evidence, Exited, Verdict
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
Matched = dict[int, Collective]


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


def _match_collectives(evidence: AllEvidence) -> list[Matched]:
    """In order of sequence number, since the first difference causes the later ones."""
    found: dict[tuple[int, str], Matched] = {}
    for rank, seen in evidence.items():
        if seen.view:
            for entry in seen.view.collectives:
                if entry.group in seen.view.communicators:
                    found.setdefault((entry.sequence, entry.group), {})[rank] = entry
    return [found[key] for key in sorted(found)]


def _name(matched: Matched, evidence: AllEvidence) -> str:
    rank, entry = next(iter(matched.items()))
    return printable(name_collective(entry, evidence[rank].view))


def _members(matched: Matched, evidence: AllEvidence) -> set[int]:
    rank, entry = next(iter(matched.items()))
    view = evidence[rank].view
    return set(view.communicators[entry.group].members) if view else set()


def _sizes_differ(matched: Matched) -> bool:
    sizes = set(map(_bytes, matched.values()))
    return len(sizes) > 1 and None not in sizes


def _size_summary(matched: Matched, evidence: AllEvidence) -> str:
    op = next(iter(matched.values())).op
    sides = clauses({rank: f"gives {tensors(entry)}" for rank, entry in matched.items()})
    return f"sizes differ in {op} {_name(matched, evidence)}: {sides}"


def _minority_of(
    subsets: list[list[int]], matched: Matched, evidence: AllEvidence
) -> tuple[int, ...]:
    """The minority, unless the members yet to come could turn it into the majority."""
    *_, second, largest = sorted(map(len, subsets))
    to_come = len(_members(matched, evidence)) - len(matched)
    return minority(subsets) if second + to_come < largest else ()


def _entered(entry: Collective, seen: Evidence) -> str:
    """The name that the user called it by: gloo records reduce_scatter as all_reduce."""
    op = stacks.waits_in(seen)
    is_last = seen.view is not None and seen.view.collectives[-1] == entry
    return op if op and op in stacks.COLLECTIVES and is_last else entry.op


def _numbered_alike_on_nccl(matched: Matched, evidence: AllEvidence) -> bool:
    """Replays of CUDA graphs take no numbers, so ranks that use them may count differently."""
    key = next(iter(matched.values())).group
    views = filter(None, (evidence[rank].view for rank in matched))
    return key.startswith("nccl") and all(key + LAUNCHES not in i.communicators for i in views)


def find_mismatch(evidence: AllEvidence, among: Collection[int]) -> Verdict | None:
    """A collective that ranks in `among` have entered, differently, and none of them has left."""
    for everyone in _match_collectives(evidence):
        matched = {r: entry for r, entry in everyone.items() if r in among and not entry.done}
        if matched and _numbered_alike_on_nccl(everyone, evidence):
            matched = everyone  # A rank may get through the wrong collective, with wrong data.
        subsets = group_ranks(matched, _family)
        if len(subsets) > 1 and "" not in subsets:
            # Ranks that have just come, or are through as a broadcast allows, show the odd side.
            matched = {r: entry for r, entry in everyone.items() if _family(entry)}
            subsets = group_ranks(matched, _family)
            ops = {r: f"calls {_entered(entry, evidence[r])}" for r, entry in matched.items()}
            summary = f"{clauses(ops)}, as collective {_name(matched, evidence)}"
            culprits = _minority_of(list(subsets.values()), matched, evidence)
            details = tuple(describe_handling(evidence, matched))
            return Verdict(FailureKind.DEADLOCK, culprits, summary, details, (_SAME_ORDER,))
        if _sizes_differ(matched):
            matched = everyone if _sizes_differ(everyone) else matched
            culprits = _minority_of(list(group_ranks(matched, _bytes).values()), matched, evidence)
            summary = _size_summary(matched, evidence)
            return Verdict(FailureKind.MISMATCH, culprits, summary, hints=(_SAME_SIZE,))
    return None


def is_size_abort(exit: Exited) -> bool:
    """Whether gloo ended this rank for receiving more bytes than it had room for."""
    return exit.status in (-signal.SIGABRT, None) and any(map(_SIZE_ABORT.search, exit.output))


def _aborted_in(evidence: AllEvidence, dead: Collection[int], received: int) -> Matched | None:
    """The survivors' records of the collective in which `dead` were sent too much."""
    shared = [m for m in _match_collectives(evidence) if not _members(m, evidence).isdisjoint(dead)]
    if uneven := next(filter(_sizes_differ, shared), None):
        return uneven
    # The survivors agree, so nothing marks the collective. Accept only an obvious one, and none
    # if an unrecorded send could have done it.
    views = [seen.view for seen in evidence.values() if seen.view]
    used = (communicator for view in views for communicator in view.communicators.values())
    if any(each.p2p and not set(each.members).isdisjoint(dead) for each in used):
        return None
    lasts = {entry for view in views for entry in view.collectives[-1:]}
    candidates = [matched for matched in shared if set(matched.values()) <= lasts]
    large = [m for m in candidates if all((_bytes(e) or 0) >= received for e in m.values())]
    return large[0] if len(large) == 1 else None


def _size_culprits(matched: Matched, dead: Collection[int], members: set[int]) -> tuple[int, ...]:
    subsets = sorted(group_ranks(matched, lambda entry: _bytes(entry) or 0).items())
    known = [ranks for _, ranks in subsets]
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


def size_mismatch(exits: Mapping[int, Exited], evidence: AllEvidence) -> Verdict | None:
    """Explains gloo's abort on unequal sizes. The rank that died is only the one that noticed."""
    dead = {rank: "\n".join(exit.output) for rank, exit in exits.items() if is_size_abort(exit)}
    if not dead:
        return None
    match = _SIZE_ABORT.search(dead[min(dead)])
    received, room = match.groups() if match else (None, None)
    amounts = f": a piece of {received} bytes came where {room} fit" if received else ""
    aborted = f"gloo aborted {name_ranks(dead)} (SIGABRT) on receiving too much{amounts}"
    survivors = {rank: seen for rank, seen in evidence.items() if rank not in dead}
    matched = _aborted_in(survivors, dead, int(received or 1))
    if matched is None:
        summary = f"sizes differ between sender and receiver; {aborted}"
        return Verdict(FailureKind.MISMATCH, (), summary, hints=(_SAME_SIZE,))
    culprits = _size_culprits(matched, dead, _members(matched, survivors))
    summary = _size_summary(matched, survivors)
    if not _sizes_differ(matched):
        summary += f", {conjugate(dead, 'gives less')}"
    return Verdict(FailureKind.MISMATCH, culprits, summary, (aborted,), (_SAME_SIZE,))
