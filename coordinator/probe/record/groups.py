"""The process groups whose members are our ranks, and the series that each is counted in."""

import contextlib
import hashlib
import inspect
import math
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...diagnosis.operations import ANY, CREATION, Communicator, Series, compact
from ...model.text import ranges
from ...oplog.counters import SeriesCounter
from ...oplog.layout import encode_detail
from ...oplog.writer import LogWriter
from .. import torch_private
from ..patches import Function, wrap
from .stores import address_of

#: Their operations meet nobody.
PRETENDING = ("fake", "threaded")
#: A program may count on a group's timeout to end a wait, and catch the error. That is assumed of
#: any timeout under the first of these, and up to the second if the default group's is longer.
_SHORT_TIMEOUT, _SHORTENED_TIMEOUT = 30.0, 300.0
#: With one of these, NCCL's waits raise at a timeout, where they would end the process.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
#: Stands for the address of the store that our ranks share, by whatever name a rank reaches it.
_OURS = "ours"
#: So many of the latest groups that torch has numbered are remembered, in case a number repeats.
_MOST_NUMBERED = 4096


def key_of(backend: str, *identity: object) -> str:
    return f"{backend}:{hashlib.blake2s(repr(identity).encode(), digest_size=6).hexdigest()}"


def _raises_timeouts(used: Communicator | None) -> bool:
    """Whether a program can catch this backend's timeout. The tensors' device does not tell."""
    if used and used.backend.startswith("nccl"):
        return any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
    return True


class RecordedGroup:
    """A process group. Each of its backends keeps an order of its own."""

    def __init__(self, log: LogWriter, cpu: SeriesCounter, gpu: SeriesCounter) -> None:
        self._log = log
        #: By whether the tensors are on the CPU.
        self.collectives = gpu, cpu
        self.raises_timeouts = tuple(_raises_timeouts(c.communicator) for c in self.collectives)
        #: The limit of its waits, likewise.
        self.limits: tuple[float, ...] = 0.0, 0.0

    def set_limit(self, limit: float) -> None:
        self.limits = tuple(limit if raises else 0.0 for raises in self.raises_timeouts)

    def transfers(self, on_cpu: bool, role: str, index: int, tag: int) -> SeriesCounter:
        """`index` is the other end's rank in the group."""
        used, counters = self.collectives[on_cpu].communicator, self._log.counters
        if used is None:
            return self.collectives[on_cpu]
        if not ANY <= index < len(used.members):
            return self._log.uncounted
        peer = ANY if index == ANY else used.members[index]
        series = Series(used.key, role, peer, tag if on_cpu else 0)  # NCCL ignores tags.
        return counters.by_series.get(series) or counters.counter(series, used)


class RecordedGroups:
    def __init__(
        self,
        log: LogWriter,
        rank: int,
        world_size: int,
        is_our_store: Callable[[object], bool],
        found: Callable[[Any], None],
    ) -> None:
        """`found` is told of each group before its first operation."""
        self._log, self._place = log, (rank, world_size)
        self._is_our_store, self._found = is_our_store, found
        #: A `WeakKeyDictionary` would do, but runs a Python function for each operation.
        self._known: dict[weakref.ref[Any], RecordedGroup] = {}
        self._foreign = RecordedGroup(log, log.uncounted, log.uncounted)
        self._alone = RecordedGroup(log, log.alone, log.alone)
        self._older = weakref.WeakSet(torch_private.registered_groups())
        #: torch names its groups from 0 again after each `init_process_group`.
        self._worlds: Counter[object] = Counter()
        self._world = ""
        self._made: Counter[object] = Counter()
        self._numbered: deque[object] = deque()
        self._making_ours, self._default_timeout = False, math.inf

    def __getitem__(self, group: Any) -> RecordedGroup:
        return self._known.get(weakref.ref(group)) or self._discover(group)

    def _remember(self, group: Any, recorded: RecordedGroup) -> RecordedGroup:
        return self._known.setdefault(weakref.ref(group, self._known.pop), recorded)

    def install(self, undo: contextlib.ExitStack) -> None:
        def making(make: Function) -> Function:
            signature = inspect.signature(make)

            def make_group(*args: Any, **kwargs: Any) -> Any:
                given = signature.bind(*args, **kwargs).arguments
                group, store = self._make(given, lambda: make(*args, **kwargs))
                if isinstance(group, dist.ProcessGroup):
                    self._remember(group, self._unrecorded(group, given["backend"]))
                    self._found(group)
                return group, store

            return make_group

        def timing(set_timeout: Function) -> Function:
            def set_group_timeout(group: Any, /, timeout: timedelta) -> None:
                set_timeout(group, timeout)
                self._set_timeout(group, timeout)

            return set_group_timeout

        def timing_backends(set_timeout: Function) -> Function:
            def set_backend_timeouts(timeout: timedelta, group: Any = None) -> None:
                set_timeout(timeout, group)
                self._set_timeout(
                    torch_private.default_group() if group is None else group, timeout
                )

            return set_backend_timeouts

        for group in self._older:
            self._found(group)
        wrap("torch.distributed.ProcessGroup.set_timeout", timing, undo)
        wrap("torch.distributed.distributed_c10d._set_pg_timeout", timing_backends, undo)
        wrap("torch.distributed.distributed_c10d._new_process_group_helper", making, undo)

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
        ranks, address = given["global_ranks_in_group"], self._address(given["store"])
        op = "new_group" if ranks else "init_process_group"
        if not self._has_our_ranks(given):
            with self._log.waiting(self._log.wait_in(encode_detail(op))):
                return make()
        if ranks and self._place[0] not in ranks:
            return make()
        if not ranks:
            self._worlds[address] += 1
            self._world = f"{address}/{self._worlds[address]}"
        name, label = f"{self._world}/{given['group_name']}", given.get("group_desc")
        made = self._describe(name, label if ranks else "world", ranks or range(self._place[1]))
        made = made._replace(certain=address == _OURS)
        limit = self._limit(given["timeout"], is_default=not ranks)
        with self._creating(made, op, limit):
            group, store = make()
        if isinstance(group, dist.ProcessGroup) and weakref.ref(group) not in self._known:
            self._add(group, made._replace(backend=str(given["backend"]))).set_limit(limit)
        return group, store

    def _address(self, store: object) -> object:
        return _OURS if self._is_our_store(store) else address_of(store)

    def _has_our_ranks(self, given: dict[str, Any]) -> bool:
        """Whether the numbers of the group's members are those of our ranks.

        That holds for a default group in which this rank has its own number, and for groups made
        from that. Trainers also call torch's helper themselves, to meet an inference engine. Such
        a group has no list of ranks, as the default group has none, but anybody may be in it.
        """
        if given["backend"] in PRETENDING:
            return False
        if given["global_ranks_in_group"]:
            return self._is_part_of_our_world(given["store"])
        if torch_private.default_group() is not None or given.get("group_desc") != "default_pg":
            return False
        number, size = given["group_rank"], given["group_size"]
        if size == self._place[1] and number != self._place[0]:
            # A rank whose number has stayed would wait for the wrong one.
            self._log.mark_incomplete("its number in torch's default group is not its RANK")
        return (number, size) == self._place

    def _is_part_of_our_world(self, store: object) -> bool:
        """For a group with a list of ranks, which met at `store`."""
        if torch_private.default_place() != self._place:
            return False
        theirs = torch_private.store_of(torch_private.default_group())
        return self._address(store) == self._address(theirs)

    def _unrecorded(self, group: Any, *backends: str) -> RecordedGroup:
        meets_nobody = group.size() == 1 or any(name in PRETENDING for name in backends)
        return self._alone if meets_nobody else self._foreign

    def _set_timeout(self, group: Any, timeout: timedelta) -> None:
        if (recorded := self[group]) not in (self._foreign, self._alone):
            is_default = group is torch_private.default_group()
            recorded.set_limit(self._limit(timeout, is_default=is_default))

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
        if name.rpartition("/")[2].isdecimal():  # These repeat only if torch's count is set back.
            self._numbered.append((name, members))
            if len(self._numbered) > _MOST_NUMBERED:
                del self._made[self._numbered.popleft()]
        key = key_of(CREATION, name, members, self._made[name, members])
        labels = {"default_pg": "world", "undefined": "", None: ""}
        label = labels.get(label, label) or f"ranks {ranges(members)}"
        return Communicator(key, label, members, CREATION, name)

    @contextlib.contextmanager
    def _creating(self, made: Communicator, op: str, limit: float = 0.0) -> Iterator[None]:
        counter = self._log.collectives(made) if len(made.members) > 1 else self._log.alone
        with self._log.waiting(self._log.begin(counter, encode_detail(op), 0, limit)):
            yield

    def _add(self, group: Any, made: Communicator) -> RecordedGroup:
        def key(backend: str) -> str:
            return backend + made.key.removeprefix(CREATION)

        def counter(backend: str) -> SeriesCounter:
            used = made._replace(key=key(backend), backend=backend, blocking=backend == "gloo")
            return self._log.collectives(used)

        names = torch_private.backend_names(group) or {"cpu": made.backend}
        gpu = next((name for device, name in names.items() if device != "cpu"), None)
        cpu = names.get("cpu") or gpu
        assert cpu
        recorded = self._remember(
            group, RecordedGroup(self._log, counter(cpu), counter(gpu or cpu))
        )
        keys = made.key, key(cpu), key(gpu or cpu)
        weakref.finalize(group, self._log.counters.release, keys).atexit = False
        torch_private.record_starts(group)
        return recorded

    def _discover(self, group: Any) -> RecordedGroup:
        """One that was split off another, made by hand, or there before the rank was."""
        unrecorded = self._unrecorded(group, *torch_private.backend_names(group).values())
        ranks = torch_private.registered_groups().get(group, ())
        has_own_number = ranks[group.rank() : group.rank() + 1] == self._place[:1]
        in_world = has_own_number and self._is_part_of_our_world(torch_private.store_of(group))
        if unrecorded is self._alone or not in_world:
            return self._remember(group, unrecorded)
        made = self._describe(f"{self._world}/{group.group_name}", group.group_desc, ranks)
        return self._add(group, made._replace(certain=False, exact=group not in self._older))
