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
    """The world, or one tensor, pipeline or data group: its `ranks`, `size`, and our `rank` in it.

    `group` is on the ranks' device and `cpu_group` on gloo, from the phase that makes them.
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
    """One rank's view of its group: its `rank` of `world_size`, and `local_rank` on its host.

    `world`, `tp`, `pp` and `dp` are its communicators, and `peers` sends messages. `store` and
    `device` exist from the `preflight` and `device` phases on. `worker` is this rank's instance,
    and `state` a dict that phases and calls share.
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
        """Show `message` to the user, and restart the deadline of the current phase or call."""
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
