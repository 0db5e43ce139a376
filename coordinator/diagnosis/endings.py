"""What became of each rank during its grace, and how to say so."""

from collections.abc import Collection
from typing import NamedTuple

from ..model.text import describe_exit, group_ranks, name_ranks, printable, shorten, signal_name
from .evidence import RankError

_MOST_GROUPS = 8


class Ending(NamedTuple):
    """How a rank that was signalled ended."""

    rank: int
    #: It was still running when the grace ended.
    killed: bool
    #: Negative for a signal; None where it is unknown.
    status: int | None = None
    #: What it raised after the signal, other than to exit.
    error: RankError | None = None
    #: It had not left the wait that was part of a deadlock.
    stuck: bool = False

    @property
    def may_have_lost_work(self) -> bool:
        return (self.killed and not self.stuck) or bool(self.error and not self.error.lost_peer)


def describe_endings(endings: Collection[Ending], signal: int, grace: float | None) -> str:
    """One line for all ranks, the rarest outcome first. `grace` is None if it was cut short."""
    outcomes = {each.rank: _outcome(each, signal, grace) for each in endings}
    parts = [
        f"{name_ranks(ranks)} {what if len(ranks) == 1 else _in_plural(what)}"
        for what, ranks in group_ranks(outcomes, str).items()
    ]
    if len(parts) > _MOST_GROUPS:
        left_out = f"{len(parts) - _MOST_GROUPS} other outcomes"
        parts[_MOST_GROUPS - 1 : -1] = [left_out]
    return f"after {signal_name(signal)}, {'; '.join(parts)}"


def _in_plural(what: str) -> str:
    return f"were{what[3:]}" if what.startswith("was ") else what


def _outcome(ending: Ending, signal: int, grace: float | None) -> str:
    if ending.stuck:
        return "was killed in the deadlock, where no handler can run"
    if ending.killed:
        when = "was cut short" if grace is None else f"of {grace:g} s ran out"
        after = f", having {_raised(ending.error)}" if ending.error else ""
        return f"was killed when the grace {when}{after}"
    if ending.error:
        return _raised(ending.error)
    if ending.status == -signal:
        return "was ended by it"
    if ending.status in (0, None, 128 + signal):
        return "ended in time"
    return describe_exit(ending.status)


def _raised(error: RankError) -> str:
    return "lost a peer" if error.lost_peer else printable(shorten(f"raised {error.headline}", 200))
