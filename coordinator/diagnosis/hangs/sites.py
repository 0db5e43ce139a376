"""Compares and shows the call sites of operations."""

from collections.abc import Collection, Iterable

from ...model.text import name_ranks, printable, shorten
from ..operations import Operation, Stack
from ..stacks import describe_frame, is_torch, is_users
from .wording import tensors

_FRAMES = 3


def site_lines(entry: Operation) -> tuple[tuple[int, str], ...]:
    """Without files and sources, which another host may keep elsewhere or fail to read."""
    return tuple(frame[1:3] for frame in entry.site)


def describe_site(site: Stack) -> list[str]:
    """Outermost first, as in a traceback. It has the user's own line if there is one."""
    frames = [frame for frame in site if not is_torch(frame)] or list(site)
    shown, own = frames[-_FRAMES:], list(filter(is_users, frames))
    if own and own[-1] not in shown:
        shown.insert(0, own[-1])
    return [printable(shorten(describe_frame(frame), 156)) for frame in shown]


def describe_entries(sides: Iterable[tuple[Collection[int], Operation]]) -> list[str]:
    """For each side, what its ranks called and from where."""
    lines = []
    for ranks, entry in sides:
        reduction = f" with {entry.reduction}" if entry.reduction not in ("", "SUM") else ""
        call = f"{entry.op} {tensors(entry)}".rstrip() + reduction
        lines.append(printable(f"{name_ranks(ranks)} called {call}"))
        lines += [f"  {line}" for line in describe_site(entry.site)]
    return lines
