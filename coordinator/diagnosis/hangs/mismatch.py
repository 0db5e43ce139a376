"""Finds one collective that its members entered differently, and groups that share a name."""

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from ...model.errors import FailureKind
from ...model.text import group_ranks, minority, name_ranks, printable, ranges
from ..evidence import AllEvidence, Verdict
from ..operations import (
    ANY,
    COLLECTIVE,
    CREATION,
    CUSTOM,
    RAW_BYTES,
    RECV,
    SEND,
    Communicator,
    Completion,
    Operation,
    family,
)
from .needs import Logs
from .sites import describe_entries, site_lines
from .waits import Waits
from .wording import clauses, conjugate, describe_handling, name_place, tensors

_SAME_ORDER = "Every member of a group must enter the same collectives in the same order."
_OTHER_LINES = (
    "These ranks came from different functions, so one side has most likely skipped a "
    f"collective, or left a loop early. {_SAME_ORDER}"
)
SAME_SIZE = "Both sides of a transfer, and all members of a collective, must agree on its size."
SAME_ARGUMENTS = (
    "Both sides of a transfer, and all members of a collective, must give the same dtype and "
    "reduction."
)
_EVERY_GROUP = (
    "Every rank must call new_group for every group, in the same order, also for those that it "
    "is not in; or else pass use_local_synchronization=True."
)
_ARGUMENTS = slice(Operation._fields.index("op"), Operation._fields.index("site"))


class Meeting(NamedTuple):
    """The members' entries of one collective, or the two of a transfer, by rank."""

    used: Communicator
    entries: dict[int, Operation]

    @property
    def sequence(self) -> int:
        return next(iter(self.entries.values())).sequence


class Difference(enum.Enum):
    """What must agree, in the order of what says the most. A value is a word for the report."""

    KIND = "collectives"
    SIZE = "sizes"
    DTYPE = "dtypes"
    REDUCTION = "reductions"


class Mismatch(NamedTuple):
    verdict: Verdict
    entries: dict[int, Operation]
    #: The ranks that are known to stand still in it.
    waiting: frozenset[int]
    #: No backend gets through it. With sizes that differ, gloo sometimes does.
    fatal: bool
    #: Members that are still at work may change the verdict.
    provisional: bool


def _dtype(entry: Operation) -> str | None:
    """An empty tensor is a placeholder, and raw bytes may stand for anything that is only moved."""
    if not entry.dtypes or 0 in entry.sizes[0]:
        return None
    return None if entry.dtypes[0] in RAW_BYTES and not entry.reduction else entry.dtypes[0]


#: Each gives an entry's own value, or None if that goes with any other.
_VALUES: dict[Difference, Callable[[Operation], Hashable]] = {
    Difference.KIND: lambda entry: (SEND if entry.op == RECV else family(entry.op), entry.root),
    Difference.SIZE: lambda entry: entry.nbytes if entry.nbytes >= 0 else None,
    Difference.DTYPE: _dtype,
    Difference.REDUCTION: lambda entry: entry.reduction or None,
}


def _differ_in(difference: Difference, entries: Collection[Operation]) -> bool:
    return len(set(map(_VALUES[difference], entries)) - {None}) > 1


def differ(one: Operation, other: Operation) -> bool:
    return any(_differ_in(each, (one, other)) for each in Difference)


def dtypes_differ(one: Operation, other: Operation) -> bool:
    return _differ_in(Difference.DTYPE, (one, other))


def difference_in(met: Meeting) -> Difference | None:
    distinct = {entry[_ARGUMENTS]: entry for entry in met.entries.values()}.values()
    found = (each for each in Difference if _differ_in(each, distinct))
    return next(found, None) if len(distinct) > 1 else None


def _sides(met: Meeting, difference: Difference) -> list[list[int]]:
    sides = group_ranks(met.entries, _VALUES[difference])
    return [ranks for value, ranks in sides.items() if value is not None]


def mismatched(logs: Logs) -> Iterator[Meeting]:
    """In order of sequence number, since the first difference causes the later ones."""
    found: dict[tuple[int, str], dict[int, Operation]] = defaultdict(dict)
    for rank, log in logs.items():
        for entry in (*log.waits, *log.recent):
            if (series := entry.series) and series.role == COLLECTIVE and entry.sequence > 0:
                found[entry.sequence, series.group][rank] = entry
    for (_, key), entries in sorted(found.items(), key=lambda item: item[0]):
        met = Meeting(logs[next(iter(entries))].communicators[key], entries)
        # Our own all-reduce compares by itself, and raises on every member.
        is_odd = met.used.backend != CUSTOM and difference_in(met)
        if is_odd and all(logs[rank].communicators[key].exact for rank in entries):
            yield met


def _calls(entry: Operation, used: Communicator, with_root: bool) -> str:
    rooted = with_root and ANY < entry.root < len(used.members)
    return f"calls {entry.op}" + (f" with root {used.members[entry.root]}" if rooted else "")


def _awaited_side(waits: Waits, sides: list[list[int]], absent: Collection[int]) -> list[int]:
    """The one side that the members which have not come are waiting for, further back."""
    needs = {wait.need for wait in map(waits.of, absent) if wait and wait.need}
    awaited = set().union(*(need.awaited for need in needs if need is not waits.matcher.store))
    holding = [side for side in sides if not awaited.isdisjoint(side)]
    return holding[0] if len(holding) == 1 else []


def judge(waits: Waits, met: Meeting, waiting: Collection[int], ended: Collection[int]) -> Mismatch:
    """`ended` are the ranks that will enter nothing more."""
    used, entries = met
    difference = difference_in(met)
    assert difference
    sides = _sides(met, difference)
    absent = waits.matcher.absent(*next(iter(entries.items())))[0]
    held_up = _awaited_side(waits, sides, absent)
    coming = {r for r in absent if r not in ended and not _is_held(waits, r, entries)}
    *_, second, largest = map(len, sides)
    culprits = minority(sides) if second + len(coming) < largest else tuple(held_up)
    verdict = collective_verdict(met, waits.evidence, len(waits.evidence), culprits)
    fatal = difference is Difference.KIND or (difference is Difference.SIZE and not used.blocking)
    return Mismatch(verdict, entries, frozenset(waiting), fatal, bool(coming) and not culprits)


def collective_verdict(
    met: Meeting, evidence: AllEvidence, world_size: int, culprits: tuple[int, ...] | None = None
) -> Verdict:
    """Unless the `culprits` are given, they are the smaller side. Without any it is a tie."""
    (used, entries), difference = met, difference_in(met)
    assert difference
    sides, details = _sides(met, difference), describe_handling(evidence, entries)
    everyone = tuple(sorted(rank for side in sides for rank in side))
    if not (culprits := minority(sides) if culprits is None else culprits):
        culprits = everyone if len(everyone) < world_size else ()
        details.append(f"it is a tie: among {name_ranks(everyone)} no side is the smaller")
    first = entries[sides[-1][0]]
    place = name_place(first, used)
    if difference is Difference.KIND:
        with_root = len({family(entry.op) for entry in entries.values()}) == 1
        ops = {rank: _calls(entry, used, with_root) for rank, entry in entries.items()}
        summary = printable(f"{clauses(ops)}, as collective {place}")
        return Verdict(FailureKind.DEADLOCK, culprits, summary, tuple(details), (_SAME_ORDER,))
    what = _VALUES[difference] if difference is Difference.REDUCTION else tensors
    gives = clauses({rank: f"gives {what(entries[rank])}" for rank in everyone})
    summary = printable(f"{difference.value} differ in {first.op} {place}: {gives}")
    hint = SAME_SIZE if difference is Difference.SIZE else SAME_ARGUMENTS
    if _have_other_callers(first, entries[sides[0][0]]):
        hint = _OTHER_LINES
    return Verdict(FailureKind.MISMATCH, culprits, summary, tuple(details), (hint,))


def _have_other_callers(one: Operation, other: Operation) -> bool:
    """Two lines of one function may be the branches of one step, as a root often has its own."""
    return [name for _, name in site_lines(one)] != [name for _, name in site_lines(other)]


def transfer_verdict(
    sender: int, send: Operation, receiver: int, receive: Operation, world_size: int
) -> Verdict:
    """For the two ends of a transfer that differ."""
    difference = Difference.SIZE if send.nbytes != receive.nbytes else Difference.DTYPE
    summary = (
        f"{difference.value} differ in message {send.sequence}: rank {sender} sends "
        f"{tensors(send)}, rank {receiver} receives {tensors(receive)}"
    )
    lines = describe_entries([([sender], send), ([receiver], receive)])
    details = ("it is a tie: either end may be the wrong one", *lines)
    ranks = tuple(sorted((sender, receiver))) if world_size > 2 else ()
    hint = SAME_SIZE if difference is Difference.SIZE else SAME_ARGUMENTS
    return Verdict(FailureKind.MISMATCH, ranks, printable(summary), details, (hint,), parting=())


def _is_held(waits: Waits, rank: int, by: Collection[int]) -> bool:
    wait = waits.blocked.get(rank)
    need = wait.need if wait and wait.can_be_judged else None
    return need is not None and not need.any_one and any(each in by for each in need.absent)


def _stands_in(waits: Waits, rank: int, entry: Operation) -> bool:
    wait = waits.blocked.get(rank)
    blocked = wait and wait.operation.number == entry.number and not wait.operation.limit
    return bool(blocked) or entry.outcome == Completion.QUEUED


def find_mismatch(waits: Waits, standing: Collection[int]) -> Mismatch | None:
    """A collective that was entered differently, and that a rank of `standing` is stuck in."""
    for met in mismatched(waits.matcher.logs):
        entries = met.entries.items()
        if waiting := [r for r, entry in entries if r in standing and _stands_in(waits, r, entry)]:
            views = ((rank, seen.view) for rank, seen in waits.evidence.items())
            idle = {rank for rank, view in views if view and view.is_idle}
            gone = {rank for rank, seen in waits.evidence.items() if seen.is_gone}
            found = judge(waits, met, waiting, idle | gone)
            if found.fatal or not waits.matcher.absent(waiting[0], met.entries[waiting[0]])[0]:
                return found
            return found._replace(provisional=True)  # It may be a late member that they wait for.
    return None


def find_collision(
    waits: Waits, stuck: Collection[int], *, hopeless: bool = False
) -> Verdict | None:
    """Groups that were made under one name with different members, if one of `stuck` is in one.

    They meet under the same keys of the store, and so may connect to each other's ranks. An absent
    member is reason enough to wait, unless the wait is `hopeless` and the groups overlap.
    """
    asked: dict[str, dict[int, Communicator]] = {}
    for rank, log in waits.matcher.logs.items():
        for used in log.communicators.values():
            if used.backend == CREATION and used.certain:
                asked.setdefault(used.name, {})[rank] = used
    all_came: dict[str, bool] = {}
    for wait in map(waits.blocked.get, stuck):
        if wait and wait.used and wait.need:
            all_came[wait.used.name] = all_came.get(wait.used.name) or not wait.need.absent
    for name, came in all_came.items():
        sides = list(group_ranks(asked.get(name, {}), lambda used: used.key).values())
        members = [asked[name][side[0]].members for side in sides]
        if len(set(members)) > 1 and (came or (hopeless and minority(sides) and _overlap(members))):
            calls = (
                conjugate(side, f"calls new_group for ranks {ranges(ranks)}")
                for side, ranks in zip(sides[:3], members, strict=False)
            )
            summary = f"different groups were made under one name: {', '.join(calls)}"
            return Verdict(FailureKind.MISMATCH, minority(sides), summary, hints=(_EVERY_GROUP,))
    return None


def _overlap(groups: list[Sequence[int]]) -> bool:
    return len(set().union(*groups)) < sum(map(len, groups))
