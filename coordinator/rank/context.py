"""What the user's code sees on a rank. Importable without torch, for annotations in the caller."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..model.text import shorten, unstyled
from ..protocol.messages import Notice, Progress

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from ..allreduce.reducer import Reducer
    from ..probe.probe import Probe
    from .peers.api import Peers

T = TypeVar("T")


class Communicators:
    """A set of ranks that communicate: `ctx.world`, `ctx.tp`, `ctx.pp` or `ctx.dp`.

    `ranks` lists its members, `size` counts them, and `rank` is this rank's place among them.
    `group` is torch's process group for them on their device, and `cpu_group` is one on gloo.
    """

    group: "dist.ProcessGroup"
    cpu_group: "dist.ProcessGroup"

    def __init__(self, name: str, ranks: tuple[int, ...], own: int) -> None:
        self.name = name
        self.ranks = ranks
        self.rank = ranks.index(own)
        self.size = len(ranks)
        self._reducer: Reducer | None = None

    def all_reduce(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """Sum in place and return the tensor. Raises `PeerLost` if the fast path loses a peer."""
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
    """One rank's view of its group. Workers, phases and called functions get it as `ctx`.

    Attributes:
        rank: This rank's number.
        world_size: The number of ranks.
        local_rank: This rank's number on its host.
        world: All ranks.
        tp: The ranks of this one's tensor-parallel group.
        pp: The ranks of this one's pipeline.
        dp: The ranks of this one's data-parallel group.
        peers: Sends messages to other ranks.
        store: A client of the group's store, from the `preflight` phase on.
        device: This rank's device, from the `device` phase on.
        worker: This rank's instance of the worker.
        state: A dict that this rank's phases and calls share.
    """

    rank: int
    world_size: int
    local_rank: int
    world: Communicators
    tp: Communicators
    pp: Communicators
    dp: Communicators
    peers: "Peers"
    store: "dist.Store"
    device: "torch.device"
    _collective: Callable[[str, Iterable[int] | None], AbstractContextManager[None]]
    _keep: Callable[[str, Callable[[], object]], object] | None = None
    _probe: "Probe"
    #: In a script's step: runs a command in the script's place.
    _run_command: Callable[[list[str]], None]
    #: Its process ends after its exit hooks, without destructors, as multiprocessing's forks do.
    _skips_teardown = False

    def __init__(self, send: Callable[[object], None], worker: object = None) -> None:
        self._send = send
        self.worker: Any = worker
        self.state: dict[Any, Any] = {}

    def progress(self, message: str) -> None:
        """Shows up to 1,000 characters, and restarts the time limit of the phase or call."""
        self._send(Progress(self.rank, shorten(unstyled(str(message)), 1000)))

    def collective(
        self, name: str, ranks: Iterable[int] | None = None
    ) -> AbstractContextManager[None]:
        """Records the `with` block as a collective among `ranks` (default: all), called `name`.

        It is for an engine's own kernels, which torch does not see. Each of `ranks` must enter a
        block of that name as often as the others. Raises `ValueError` if `ranks` lacks this rank.
        """
        return self._collective(name, ranks)

    def keep(self, key: str, build: Callable[[], T]) -> T:
        """`build()`'s CPU tensors, in its dicts and lists, built once for a supervisor's groups.

        Each rank has its own. Later groups map them copy-on-write, so `key` must name all that they
        depend on, and `build` must not communicate. Outside a supervisor it only calls `build`.
        Raises `MemoryError` if they don't fit.
        """
        if not isinstance(key, str) or not callable(build):
            given = shorten(f"{key!r} and a {type(build).__name__}", 100)
            raise TypeError(f"keep() takes a string and a function, not {given}")
        return build() if self._keep is None else cast(T, self._keep(key, build))

    def _notice(self, message: str, topic: str = "") -> None:
        self._send(Notice(self.rank, message, topic))
