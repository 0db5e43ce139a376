"""Finds one collective that its members entered differently, and groups that share a name."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...model.errors import FailureKind
from ...model.text import group_ranks, minority, name_ranks, printable, ranges
from ..evidence import Verdict
from ..operations import ANY, COLLECTIVE, CREATION, Communicator, Completion, Operation, family
from .needs import Logs
from .waits import Waits
from .wording import clauses, conjugate, describe_handling, name_place, tensors

_SAME_ORDER = "Every member of a group must enter the same collectives in the same order."
SAME_SIZE = "Both sides of a transfer, and all members of a collective, must agree on its size."
_EVERY_GROUP = (
    "Every rank must call new_group for every group, in the same order, also for those that it "
    "is not in; or else pass use_local_synchronization=True."
)


class Meeting(NamedTuple):
    """The members' entries of one collective, by rank."""

    used: Communicator
    entries: dict[int, Operation]


class Mismatch(NamedTuple):
    verdict: Verdict
    entries: dict[int, Operation]
    #: The ranks that are known to stand still in it.
    waiting: frozenset[int]
    #: No backend gets through it. With sizes that differ, gloo sometimes does.
    fatal: bool
    #: Members that are still at work may change the verdict.
    provisional: bool


def _kind(entry: Operation) -> tuple[str, int]:
    return family(entry.op), entry.root


def differ(one: Operation, other: Operation) -> bool:
    sizes_differ = one.nbytes != other.nbytes and min(one.nbytes, other.nbytes) >= 0
    other_op = one.op != other.op and family(one.op) != family(other.op)
    return sizes_differ or other_op or one.root != other.root


def mismatched(logs: Logs) -> Iterator[Meeting]:
    """In order of sequence number, since the first difference causes the later ones."""
    found: dict[tuple[int, str], dict[int, Operation]] = defaultdict(dict)
    for rank, log in logs.items():
        for entry in (*log.waits, *log.recent):
            if (series := entry.series) and series.role == COLLECTIVE and entry.sequence > 0:
                found[entry.sequence, series.group][rank] = entry
    for (_, key), entries in sorted(found.items(), key=lambda item: item[0]):
        distinct = {(e.op, e.root, e.nbytes): e for e in entries.values()}.values()
        model = max(distinct, key=lambda entry: entry.nbytes)
        if any(differ(model, entry) for entry in distinct) and all(
            logs[rank].communicators[key].exact for rank in entries
        ):
            yield Meeting(logs[next(iter(entries))].communicators[key], entries)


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
    rank, first = next(iter(entries.items()))
    by_kind = list(group_ranks(entries, _kind).values())
    sized = {rank: entry for rank, entry in entries.items() if entry.nbytes >= 0}
    sides = by_kind if by_kind[1:] else list(group_ranks(sized, lambda e: e.nbytes).values())
    absent = waits.matcher.absent(rank, first)[0]
    held_up = _awaited_side(waits, sides, absent)
    coming = {r for r in absent if r not in ended and not _is_held(waits, r, entries)}
    *_, second, largest = map(len, sides)
    culprits = minority(sides) if second + len(coming) < largest else tuple(held_up)
    details = describe_handling(waits.evidence, entries)
    provisional = bool(coming) and not culprits
    if not culprits:
        everyone = tuple(sorted(rank for side in sides for rank in side))
        culprits = everyone if len(everyone) < len(waits.evidence) else ()
        details.append(f"it is a tie: among {name_ranks(everyone)} no side is the smaller")
    place = name_place(first, used)
    if by_kind[1:]:
        with_root = len({family(entry.op) for entry in entries.values()}) == 1
        ops = {rank: _calls(entry, used, with_root) for rank, entry in entries.items()}
        kind, summary = FailureKind.DEADLOCK, f"{clauses(ops)}, as collective {place}"
    else:
        gives = clauses({rank: f"gives {tensors(entry)}" for rank, entry in sized.items()})
        kind, summary = FailureKind.MISMATCH, f"sizes differ in {first.op} {place}: {gives}"
    hint = _SAME_ORDER if by_kind[1:] else SAME_SIZE
    verdict = Verdict(kind, culprits, printable(summary), tuple(details), (hint,))
    fatal = bool(by_kind[1:]) or not used.blocking
    return Mismatch(verdict, entries, frozenset(waiting), fatal, provisional)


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
