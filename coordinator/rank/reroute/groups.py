"""Which process groups have a fast path. All of a group's members come to the same answer."""

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...allreduce.negotiation import negotiate
from ...allreduce.team import Team
from ...model.text import ranges
from ...probe import patches, torch_private
from ...probe.patches import Function
from .queue import PendingSum, SumQueue

_CPU = torch.device("cpu")


class Introduction(NamedTuple):
    """What a rank tells the others in a process group that the user's code makes."""

    #: The id of our group.
    group: str
    rank: int
    host: int


class Route(NamedTuple):
    sums: SumQueue
    #: gloo's own, which follow `set_timeout`.
    options: Any


class ReroutedGroups:
    def __init__(
        self, own: Introduction, notice: Callable[[str], None], failed: Callable[[PendingSum], None]
    ) -> None:
        self._own, self._notice, self._failed = own, notice, failed
        self.routes: dict[Any, Route] = {}
        self._closing: list[SumQueue] = []
        self._making_ours = False

    def install(self, undo: contextlib.ExitStack) -> None:
        def making(make: Function) -> Function:
            signature = inspect.signature(make)

            def make_group(*args: Any, **kwargs: Any) -> Any:
                given = signature.bind(*args, **kwargs).arguments
                keys = self._introduce(given)
                group, store = make(*args, **kwargs)
                if keys and torch_private.backend_names(group).get("cpu") == "gloo":
                    self._adopt_users(group, given, keys)
                return group, store

            return make_group

        def ending(end: Function) -> Function:
            def end_group(group: Any) -> None:
                self._release(group)
                end(group)

            return end_group

        def aborting(abort: Function) -> Function:
            def abort_group(group: Any) -> None:
                if route := self.routes.get(group):
                    route.sums.interrupt()
                self._release(group)
                abort(group)

            return abort_group

        patches.wrap("torch.distributed.distributed_c10d._new_process_group_helper", making, undo)
        patches.wrap("torch.distributed.ProcessGroup.shutdown", ending, undo)
        patches.wrap("torch.distributed.ProcessGroup.abort", aborting, undo)
        undo.callback(self._release_all)

    @contextlib.contextmanager
    def making_ours(self) -> Iterator[None]:
        """Ours are adopted in a later phase, once the backend itself has been checked."""
        self._making_ours = True
        try:
            yield
        finally:
            self._making_ours = False

    def adopt(self, group: Any, name: str, ranks: tuple[int, ...], hosts: tuple[int, ...]) -> None:
        """A collective, for a group of two or more with gloo for its CPU tensors."""
        # The backend is below the dispatcher, so what we send on it is not counted as the user's.
        gloo = torch_private.gloo_of(group)
        timeout = torch_private.timeout_in(gloo.options)
        team = Team(name, group.rank(), ranks, hosts, gloo, gloo, _CPU, timeout, gloo)
        choice = negotiate(team, "auto")
        if choice.reducer:
            sums = SumQueue(choice.reducer, self._failed)
            self.routes[group] = Route(sums, gloo.options)
        elif group.rank() == 0:
            self._notice(f"torch's all-reduce on {name} stays with gloo: {choice.reason}")

    def interrupt(self) -> None:
        for sums in [*(route.sums for route in list(self.routes.values())), *self._closing]:
            sums.interrupt()

    def finish(self) -> None:
        """At exit: peers may need an all-reduce that this rank has issued and not waited for."""
        self._release_all()
        for sums in self._closing:
            sums.join()

    def _release_all(self) -> None:
        for group in list(self.routes):
            self._release(group)

    def _release(self, group: Any) -> None:
        if route := self.routes.pop(group, None):
            route.sums.close()
            self._closing = [*(each for each in self._closing if each.is_running), route.sums]

    def _introduce(self, given: dict[str, Any]) -> list[str]:
        """Before the group is made. Returns the keys of all its members, if it may qualify.

        gloo connects every member to every other. So by the time that it returns on any, each of
        ours has written its key, and all of them see the same. A process from outside writes none.
        """
        backend, size, rank = str(given["backend"]), given["group_size"], given["group_rank"]
        on_gloo = "gloo" in backend or backend == dist.Backend.UNDEFINED
        connects = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0"
        if self._making_ours or not (on_gloo and connects) or size < 2 or rank is None:
            return []
        keys = [f"coordinator/member/{given['group_name']}/{size}/{each}" for each in range(size)]
        given["store"].set(keys[rank], json.dumps(self._own))
        return keys

    def _adopt_users(self, group: Any, given: dict[str, Any], keys: list[str]) -> None:
        store = given["store"]
        if not store.check(keys):
            return
        members = [Introduction(*json.loads(each)) for each in store.multi_get(keys)]
        groups, ranks, hosts = zip(*members, strict=True)
        if len(set(groups)) == 1:
            name = given.get("group_desc") if given["global_ranks_in_group"] else "world"
            named = name and name != "undefined"
            self.adopt(group, str(name) if named else f"ranks {ranges(ranks)}", ranks, hosts)
