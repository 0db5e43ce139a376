"""The process groups whose members are our ranks, and the series that each is counted in."""

import contextlib
import hashlib
import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...diagnosis.operations import ANY, CREATION, Communicator, Series, compact
from ...model.text import ranges
from ...oplog.layout import encode_detail
from ...oplog.writer import LogWriter, SeriesCounter
from ..observe import torch_private
from .stores import address_of

Function = Callable[..., Any]
#: Their operations meet nobody.
_PRETENDING = ("fake", "threaded")
#: A program may count on a group's timeout to end a wait, and catch the error. That is assumed of
#: any timeout under the first of these, and up to the second if the default group's is longer.
_SHORT_TIMEOUT, _SHORTENED_TIMEOUT = 30.0, 300.0


def key_of(backend: str, *identity: object) -> str:
    return f"{backend}:{hashlib.blake2s(repr(identity).encode(), digest_size=6).hexdigest()}"


class RecordedGroup:
    """A process group. Each of its backends keeps an order of its own."""

    def __init__(self, log: LogWriter, cpu: SeriesCounter, gpu: SeriesCounter) -> None:
        self._log = log
        #: By whether the tensors are on the CPU.
        self.collectives = gpu, cpu
        #: The limit of its waits, likewise. On a GPU a timeout ends the process, not the wait.
        self.limits = 0.0, 0.0

    def transfers(self, on_cpu: bool, role: str, index: int, tag: int) -> SeriesCounter:
        """`index` is the other end's rank in the group."""
        used = self.collectives[on_cpu].communicator
        if used is None or not ANY <= index < len(used.members):
            return self._log.uncounted
        peer = ANY if index == ANY else used.members[index]
        series = Series(used.key, role, peer, tag if on_cpu else 0)  # NCCL ignores tags.
        return self._log.counters.get(series) or self._log.counter(series, used)


class RecordedGroups:
    def __init__(
        self,
        log: LogWriter,
        rank: int,
        world_size: int,
        our_port: int,
        found: Callable[[Any], None],
    ) -> None:
        """`found` is told of each group before its first operation."""
        self._log, self._place, self._our_port, self._found = (
            log,
            (rank, world_size),
            our_port,
            found,
        )
        self._known: weakref.WeakKeyDictionary[Any, RecordedGroup] = weakref.WeakKeyDictionary()
        self._foreign = RecordedGroup(log, log.uncounted, log.uncounted)
        self._older = weakref.WeakSet(torch_private.registered_groups())
        for group in self._older:
            found(group)
        #: torch names its groups from 0 again after each `init_process_group`.
        self._worlds: Counter[object] = Counter()
        self._world = ""
        self._made: Counter[object] = Counter()
        self._making_ours, self._default_timeout = False, math.inf

    def __getitem__(self, group: Any) -> RecordedGroup:
        return self._known.get(group) or self._discover(group)

    def install(self, undo: contextlib.ExitStack) -> None:
        def making(make: Function) -> Function:
            signature = inspect.signature(make)

            def make_group(*args: Any, **kwargs: Any) -> Any:
                given = signature.bind(*args, **kwargs).arguments
                group, store = self._make(given, lambda: make(*args, **kwargs))
                if isinstance(group, dist.ProcessGroup):
                    self._known.setdefault(group, self._foreign)
                    self._found(group)
                return group, store

            return make_group

        def timing(set_timeout: Function) -> Function:
            def set_group_timeout(group: Any, /, timeout: timedelta) -> None:
                set_timeout(group, timeout)
                if (recorded := self[group]) is not self._foreign:
                    is_default = group is torch_private.default_group()
                    recorded.limits = 0.0, self._limit(timeout, is_default=is_default)

            return set_group_timeout

        torch_private.wrap(dist.ProcessGroup, "set_timeout", timing, undo)
        torch_private.require(dist.distributed_c10d, "_new_process_group_helper")
        torch_private.wrap(dist.distributed_c10d, "_new_process_group_helper", making, undo)

    @contextlib.contextmanager
    def making_ours(self) -> Iterator[None]:
        """The timeout of a group of ours is a last resort, which no program counts on."""
        self._making_ours = True
        try:
            yield
        finally:
            self._making_ours = False

    def make_private(self, name: str, label: str, ranks: Sequence[int], make: Function) -> Any:
        """For a group of ours that torch's registry does not know."""
        made = self._describe(name, label, ranks)
        with self._creating(made, "new_group"):
            group = make()
        self._add(group, made)
        return group

    def _make(self, given: dict[str, Any], make: Function) -> Any:
        ranks, address = given["global_ranks_in_group"], address_of(given["store"])
        place = (
            torch_private.default_place() if ranks else (given["group_rank"], given["group_size"])
        )
        if ranks and self._place[0] not in ranks and place == self._place:
            return make()
        if place != self._place or given["backend"] in _PRETENDING:
            with self._waiting_outside("new_group" if ranks else "init_process_group"):
                return make()
        if not ranks:
            self._worlds[address] += 1
            self._world = f"{address}/{self._worlds[address]}"
        name, label = f"{self._world}/{given['group_name']}", given.get("group_desc")
        made = self._describe(name, label if ranks else "world", ranks or range(self._place[1]))
        made = made._replace(certain=address == self._our_port)
        limit = self._limit(given["timeout"], is_default=not ranks)
        with self._creating(made, "new_group" if ranks else "init_process_group", limit):
            group, store = make()
        if isinstance(group, dist.ProcessGroup) and group not in self._known:
            self._add(group, made._replace(backend=str(given["backend"]))).limits = 0.0, limit
        return group, store

    def _limit(self, given: timedelta, *, is_default: bool) -> float:
        if self._making_ours:
            return 0.0
        timeout = given.total_seconds()
        if is_default:
            self._default_timeout = timeout
        shortened = timeout < min(self._default_timeout, _SHORTENED_TIMEOUT)
        return timeout if shortened or timeout < _SHORT_TIMEOUT else 0.0

    def _describe(self, name: str, label: str | None, ranks: Sequence[int]) -> Communicator:
        members = compact(ranks)
        self._made[name, members] += 1
        key = key_of(CREATION, name, members, self._made[name, members])
        labels = {"default_pg": "world", "undefined": "", None: ""}
        label = labels.get(label, label) or f"ranks {ranges(members)}"
        return Communicator(key, label, members, CREATION, name)

    @contextlib.contextmanager
    def _creating(self, made: Communicator, op: str, limit: float = 0.0) -> Iterator[None]:
        counter = self._log.collectives(made) if len(made.members) > 1 else self._log.uncounted
        with self._log.waiting(self._log.begin(counter, encode_detail(op), 0, limit)):
            yield

    def _waiting_outside(self, op: str) -> contextlib.AbstractContextManager[None]:
        return self._log.waiting(self._log.wait_in(encode_detail(op)))

    def _add(self, group: Any, made: Communicator) -> RecordedGroup:
        def counter(backend: str) -> SeriesCounter:
            key = backend + made.key.removeprefix(CREATION)
            blocking = backend == "gloo"
            return self._log.collectives(made._replace(key=key, backend=backend, blocking=blocking))

        names = torch_private.backend_names(group) or {"cpu": made.backend}
        gpu = next((name for device, name in names.items() if device != "cpu"), None)
        cpu = names.get("cpu") or gpu
        assert cpu
        self._known[group] = recorded = RecordedGroup(self._log, counter(cpu), counter(gpu or cpu))
        return recorded

    def _discover(self, group: Any) -> RecordedGroup:
        """One that was split off another, made by hand, or there before the rank was."""
        ranks = torch_private.registered_groups().get(group, ())
        ours = torch_private.default_place() == self._place
        pretends = any(name in _PRETENDING for name in torch_private.backend_names(group).values())
        if pretends or not ours or ranks[group.rank() : group.rank() + 1] != self._place[:1]:
            return self._known.setdefault(group, self._foreign)
        made = self._describe(f"{self._world}/{group.group_name}", group.group_desc, ranks)
        return self._add(group, made._replace(certain=False, exact=group not in self._older))
