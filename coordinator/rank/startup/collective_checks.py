"""Runs each collective on each of a rank's groups, and checks every element of the result.

The command line imports this module to name its functions, so torch is imported on first use.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from ..context import Communicators, RankContext

_LENGTH = 4099  # A prime, so that no transport's chunks divide it.
_REPLY_SECONDS = 60


class WrongResult(RuntimeError):
    """A collective completed with the wrong data."""


def check_collectives(ctx: "RankContext") -> None:
    """A phase. Leaves the operations that passed in `ctx.state`, by group."""
    proved = ctx.state["proved"] = {}
    teams = {"world": ctx.world, "tp": ctx.tp, "pp": ctx.pp, "dp": ctx.dp}
    for name, team in teams.items():
        if name == "world" or 1 < team.size < ctx.world_size:
            for op, got, wanted in _trials(team, ctx.device):
                _compare(f"{op} on {name}", got, wanted)
                proved.setdefault(name, []).append(op)


def check_messages(ctx: "RankContext") -> dict[str, list[str]]:
    """A call. Asks the next rank who it is, and returns all that this rank has proved."""
    neighbour = (ctx.rank + 1) % ctx.world_size
    answer = ctx.peers.call(neighbour, _own_rank).result(_REPLY_SECONDS)
    if answer != neighbour:
        raise WrongResult(f"a message to rank {neighbour} was answered by rank {answer}")
    return dict(ctx.state["proved"])


def _own_rank(ctx: "RankContext") -> int:
    return ctx.rank


def _compare(what: str, got: "Tensor", wanted: "Tensor") -> None:
    wrong = (got != wanted).nonzero().flatten().tolist()
    if wrong:
        raise WrongResult(
            f"{what} gave {len(wrong)} wrong elements of {len(wanted)}; "
            f"element {wrong[0]} is {got[wrong[0]].item()}, not {wanted[wrong[0]].item()}"
        )


def _trials(team: "Communicators", device: Any) -> Iterator[tuple[str, "Tensor", "Tensor"]]:
    """Each operation's name, its result and the right one."""
    import torch
    import torch.distributed as dist

    def data(source: int, target: int = 0) -> "Tensor":
        # Small whole numbers, whose sums are exact in any order.
        values = torch.arange(_LENGTH, device=device) + 7 * team.ranks[source] + 13 * target
        return (values % 251).float()

    def total(target: int = 0) -> "Tensor":
        return torch.stack([data(member, target) for member in members]).sum(0)

    def blank(parts: int = 1) -> "Tensor":
        return torch.full((parts * _LENGTH,), -1.0, dtype=torch.float32, device=device)

    me, members, group = team.rank, range(team.size), team.group
    yield "ctx all_reduce", team.all_reduce(data(me)), total()

    dist.all_reduce(got := data(me), group=group)
    yield "all_reduce", got, total()

    dist.broadcast(got := data(me), src=team.ranks[-1], group=group)
    yield "broadcast", got, data(team.size - 1)

    dist.all_gather(parts := [blank() for _ in members], data(me), group=group)
    yield "all_gather", torch.cat(parts), torch.cat([data(member) for member in members])

    outgoing = [data(me, member) for member in members]
    dist.reduce_scatter(got := blank(), [part.clone() for part in outgoing], group=group)
    yield "reduce_scatter", got, total(me)

    dist.all_to_all_single(got := blank(team.size), torch.cat(outgoing), group=group)
    yield "all_to_all", got, torch.cat([data(member, me) for member in members])

    if team.size > 1:
        before, after = (me - 1) % team.size, (me + 1) % team.size
        ring = [
            dist.P2POp(dist.isend, data(me), team.ranks[after], group),
            dist.P2POp(dist.irecv, got := blank(), team.ranks[before], group),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        yield "send/recv", got, data(before)
