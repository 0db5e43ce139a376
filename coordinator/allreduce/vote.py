"""Agreement on whether a step worked on every member."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..model.errors import PeerLost
from ..model.text import group_ranks, name_ranks, printable, shorten
from .team import Team

_BALLOT_BYTES = 512
_REASONS_SHOWN = 3


class Unsupported(Exception):
    """A step's own explanation of why this member cannot go on."""


class VoteLost(Exception):
    """Raised on every member, with the same text and the same global `ranks`."""

    def __init__(self, reason: str, ranks: tuple[int, ...]) -> None:
        super().__init__(reason)
        self.ranks = ranks


@dataclass(frozen=True)
class _Ballot:
    #: "yes", "no", or "victim" for a member that only lost a peer.
    verdict: str
    text: str

    def encode(self) -> bytes:
        text = self.text
        while len(data := json.dumps([self.verdict, text]).encode()) > _BALLOT_BYTES:
            text = shorten(text, len(text) * 3 // 4)
        return data.ljust(_BALLOT_BYTES)


def vote(team: Team, doing: str, step: Callable[[], str | None]) -> list[str]:
    """Runs `step` on every member. Returns the short text that each returned, or raises on all."""
    ballots = _collect(team, _attempt(step))
    for verdict in ("no", "victim"):
        against = {team.ranks[i]: b.text for i, b in enumerate(ballots) if b.verdict == verdict}
        if against:
            subsets = list(group_ranks(against, str).items())
            reasons = [f"{name_ranks(ranks)} {doing}: {why}" for why, ranks in subsets]
            if others := [rank for _, ranks in subsets[_REASONS_SHOWN:] for rank in ranks]:
                reasons[_REASONS_SHOWN:] = [f"so did {name_ranks(others)}"]
            raise VoteLost("; ".join(reasons), tuple(against) if verdict == "no" else ())
    return [ballot.text for ballot in ballots]


def _attempt(step: Callable[[], str | None]) -> _Ballot:
    try:
        return _Ballot("yes", step() or "")
    except PeerLost as error:
        return _Ballot("victim", printable(str(error)))
    except Unsupported as error:
        return _Ballot("no", printable(str(error)))
    except Exception as error:
        return _Ballot("no", printable(f"{type(error).__name__}: {error}"))


def _collect(team: Team, ballot: _Ballot) -> list[_Ballot]:
    own = torch.frombuffer(bytearray(ballot.encode()), dtype=torch.uint8)
    data = _gather_everywhere(team, own).numpy().tobytes()
    rows = [data[at : at + _BALLOT_BYTES] for at in range(0, len(data), _BALLOT_BYTES)]
    ballots = {row: _Ballot(*json.loads(row)) for row in set(rows)}  # Most are alike.
    return [ballots[row] for row in rows]


def _gather_everywhere(team: Team, own: torch.Tensor) -> torch.Tensor:
    """Every member's tensor, stacked. Through member 0, as gloo's all_gather is a slow ring."""
    stack = own.new_empty(team.size, *own.shape)
    gather, broadcast = dist.GatherOptions(), dist.BroadcastOptions()
    gather.rootRank = broadcast.rootRank = 0
    team.cpu_group.gather([list(stack)] if team.rank == 0 else [], [own], gather).wait()
    team.cpu_group.broadcast([stack], broadcast).wait()
    return stack
