"""What the user's code sees on a rank. Importable without torch, for annotations in the caller."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..model.text import shorten
from ..protocol.messages import Notice, Progress

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from ..allreduce import Reducer
    from .peers.api import Peers


class Communicators:
    """Ranks that communicate: the world, or one tensor, pipeline or data group."""

    #: On the ranks' device, and on gloo. Both exist from the phase that makes them.
    group: "dist.ProcessGroup"
    cpu_group: "dist.ProcessGroup"

    def __init__(self, name: str, ranks: tuple[int, ...], own: int) -> None:
        self.name = name
        self.ranks = ranks
        self.rank = ranks.index(own)
        self.size = len(ranks)
        self._reducer: Reducer | None = None

    def all_reduce(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """Sum in place, on the fast path where there is one, and return the tensor."""
        if self._reducer is not None:
            return self._reducer.reduce(tensor)
        if self.size > 1:
            from ..allreduce.reducer import reduce_by

            reduce_by(self.cpu_group if tensor.is_cpu else self.group, tensor)
        return tensor

    def __repr__(self) -> str:
        return f"<Communicators {self.name}: {self.rank} of {self.size}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("group", "cpu_group"):
                raise AttributeError(
                    f"ctx.{self.name}.{name} does not exist: the phase that makes it has not run, "
                    'the group has ended, or process_group is "none"'
                )
            return object.__getattribute__(self, name)


class RankContext:
    """One rank's view of its group."""

    rank: int
    world_size: int
    local_rank: int
    world: Communicators
    tp: Communicators
    pp: Communicators
    dp: Communicators
    peers: "Peers"
    #: From the `preflight` phase on.
    store: "dist.Store"
    #: From the `device` phase on.
    device: "torch.device"

    def __init__(self, send: Callable[[object], None], worker: object = None) -> None:
        self._send = send
        self.worker: Any = worker
        self.state: dict[Any, Any] = {}

    def progress(self, message: str) -> None:
        """Show `message` to the user, and restart the deadline of the current phase or call."""
        self._send(Progress(self.rank, shorten(str(message), 1000)))

    def _notice(self, message: str) -> None:
        self._send(Notice(self.rank, message))
