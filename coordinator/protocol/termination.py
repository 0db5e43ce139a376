"""Decides when no message is left anywhere, from one snapshot of each rank's counters.

The ranks keep four rules:

1. A message is counted as sent before it leaves.
2. It is counted as handled once, when its handler has finished.
3. Only unfinished work sends. A reply is a message, and a hold is a message to oneself.
4. A snapshot is atomic on its rank. Different ranks may take theirs at any times.

Quiet is never declared early. Suppose that every pair agrees, and call a message late if it was
sent after its sender's snapshot. Take the first late one: B sent it, while handling M from A. M is
not late, so A's snapshot counts it, and B's does not. As the pair agrees, B's counts a message from
A that A's does not: a late one, handled before B's snapshot and so sent before the first. Hence
none is late, and the snapshots count every message that will ever be sent.

Quiet is never missed: after the last handler the counters stand still, and by 1 and 2 they agree.

Barriers, local futures and totals over all pairs each end too early.
tests/protocol/test_termination_search.py finds a counterexample to each, and none to this.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from ..diagnosis.evidence import Counters
from ..model.text import printable, shorten

_NOTHING = Counters({}, {})
_MAX_LINES = 8


class MessageCounter:
    """One rank's counters. Its owner makes each method atomic."""

    def __init__(self) -> None:
        self._sent: dict[int, int] = {}
        self._handled: dict[int, int] = {}

    def sending(self, receiver: int) -> None:
        self._sent[receiver] = self._sent.get(receiver, 0) + 1

    def finished(self, sender: int, count: int = 1) -> None:
        if count:
            self._handled[sender] = self._handled.get(sender, 0) + count

    def snapshot(self) -> Counters:
        return Counters(dict(self._sent), dict(self._handled))


def behind(snapshots: Mapping[int, Counters]) -> list[tuple[int, int, int, int]]:
    """Sender, receiver, sent and handled for each pair that disagrees. Empty means quiet."""
    pairs = {(rank, peer) for rank, counters in snapshots.items() for peer in counters.sent}
    pairs |= {(peer, rank) for rank, counters in snapshots.items() for peer in counters.handled}
    found = []
    for sender, receiver in pairs:
        sent = snapshots.get(sender, _NOTHING).sent.get(receiver, 0)
        handled = snapshots.get(receiver, _NOTHING).handled.get(sender, 0)
        if sent != handled:
            found.append((sender, receiver, sent, handled))
    return sorted(found)


def summarize(names: Iterable[str]) -> tuple[str, ...]:
    """A few entries however many handlers there are, the commonest first."""
    counts = Counter(names).most_common()
    shown = [name if n == 1 else f"{name} ({n} times)" for name, n in counts[:_MAX_LINES]]
    rest = sum(n for _, n in counts[_MAX_LINES:])
    return (*shown, f"{rest} more") if rest else tuple(shown)


def describe_unfinished(snapshots: Mapping[int, Counters]) -> tuple[tuple[int, ...], list[str]]:
    """The ranks that hold up the drain, and the lines of a report."""
    # A silent sender's count is unknown, so its pairs say nothing about their receivers.
    pairs = [pair for pair in behind(snapshots) if pair[0] in snapshots]
    running = {rank: counters.running for rank, counters in snapshots.items() if counters.running}
    waiting = {rank: counters.waiting for rank, counters in snapshots.items() if counters.waiting}
    late = {receiver for _, receiver, sent, handled in pairs if sent > handled}
    culprits = (running.keys() | (late - snapshots.keys())) or (late - waiting.keys()) or late
    lines = [
        *_some([_names(rank, "is still running", running[rank]) for rank in sorted(running)]),
        *_some([_names(rank, "awaits a reply in", waiting[rank]) for rank in sorted(waiting)]),
        *_some([_pair(*pair, answered=pair[1] in snapshots) for pair in pairs]),
    ]
    return tuple(sorted(culprits)), lines


def _names(rank: int, verb: str, names: tuple[str, ...]) -> str:
    return f"rank {rank} {verb}: {shorten(printable(', '.join(names)), 400)}"


def _pair(sender: int, receiver: int, sent: int, handled: int, *, answered: bool) -> str:
    head = f"rank {sender} -> rank {receiver}: {sent} sent"
    if not answered:
        return f"{head}, and rank {receiver} did not report its count"
    moving = " (messages are still flowing)" if handled > sent else ""
    return f"{head}, {handled} handled{moving}"


def _some(lines: list[str]) -> list[str]:
    extra = len(lines) - _MAX_LINES
    return lines if extra <= 0 else [*lines[:_MAX_LINES], f"and {extra} more like these"]
