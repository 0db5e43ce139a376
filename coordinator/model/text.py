"""Wording shared by reports, logs and errors."""

import difflib
import itertools
import re
import signal
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|\(B)")


def printable(text: str) -> str:
    """One line that a terminal shows rather than obeys."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def unstyled(text: str) -> str:
    """Without the sequences that set a terminal's colours, move its cursor or make a link."""
    return _SEQUENCE.sub("", text)


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def ranges(ranks: Iterable[int]) -> str:
    """`0-1,3-63`."""
    consecutive = itertools.groupby(enumerate(sorted(set(ranks))), lambda at: at[1] - at[0])
    runs = ([rank for _, rank in run] for _, run in consecutive)
    return shorten(",".join(f"{r[0]}-{r[-1]}" if r[1:] else str(r[0]) for r in runs), 120)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-1,3`."""
    unique = set(ranks)
    return f"rank{'' if len(unique) == 1 else 's'} {ranges(unique)}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(status: int | None) -> str:
    """`status` is negative for a signal, and None where only the parent could know it."""
    if status is None:
        return "died"
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"


def nearest(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error about `word`, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


def group_ranks(values: Mapping[int, V], key: Callable[[V], K]) -> dict[K, list[int]]:
    """The ranks that share each key, smallest subset first."""
    subsets: dict[K, list[int]] = {}
    for rank in sorted(values):
        subsets.setdefault(key(values[rank]), []).append(rank)
    return dict(sorted(subsets.items(), key=lambda subset: len(subset[1])))


def minority(subsets: Iterable[list[int]]) -> tuple[int, ...]:
    """Everyone outside the largest subset; nobody if two tie for largest."""
    *rest, largest = sorted(subsets, key=len)
    if rest and len(rest[-1]) == len(largest):
        return ()
    return tuple(sorted(rank for subset in rest for rank in subset))


def plain(text: str) -> str:
    """Lines that a terminal shows rather than obeys."""
    return "\n".join(map(printable, text.split("\n")))
