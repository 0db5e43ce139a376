"""Makes and destroys a rank's process groups."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from ...allreduce.reducer import Reducer
from ...allreduce.team import Team
from ...diagnosis.operations import ANY, CUSTOM, Communicator, compact
from ...model.errors import Diagnosis, FailureKind
from ...probe.patches import Function, wrap
from ...probe.record.groups import key_of
from ...probe.record.tensors import describe_one
from ...probe.torch_private import private_group, record_starts
from ...protocol.messages import Setup
from ...system import log
from ...system.clock import as_timeout
from ..context import Communicators, RankContext
from ..hosting_interface import Hosting
from ..reroute.groups import ReroutedGroups


class ProcessGroups:
    """In "default" mode torch's registry knows the groups. In "private" mode only we do."""

    def __init__(self, ctx: RankContext, hosting: Hosting) -> None:
        self._ctx, self._hosting = ctx, hosting
        self.private = self._owns_default = self._meet_first = False
        self._rerouted: ReroutedGroups | None = None
        self._timeout, self._name, self._interface = 0.0, "", ""
        self._made: list[dist.ProcessGroup] = []
        self._undestructed: list[dist.ProcessGroup] = []
        self._patches = contextlib.ExitStack()
        self._teams: dict[tuple[int, ...], Communicators] = {}

    def configure(self, setup: Setup, interface: str, rerouted: ReroutedGroups | None) -> None:
        self._recorder, self._rerouted = self._ctx._probe.recorder, rerouted
        spec, self._name = setup.settings.spec, setup.settings.group
        self.private, self._timeout = spec.process_group == "private", spec.timeouts.collective
        self._interface, self._meet_first = interface, setup.any_hosted

    def teams(self) -> list[Communicators]:
        """One for each distinct set of ranks."""
        return list(self._teams.values())

    def on_nccl(self) -> list[dist.ProcessGroup]:
        return [group for group in list(self._made) if group.name().startswith("nccl")]

    def aliases(self, team: Communicators) -> Iterator[Communicators]:
        ctx = self._ctx
        return (each for each in (ctx.world, ctx.tp, ctx.pp, ctx.dp) if each.ranks == team.ranks)

    def make(self, team: Communicators) -> None:
        """Give `team` its two communicators, or those of a team with the same ranks."""
        if twin := self._teams.get(team.ranks):
            team.group, team.cpu_group = twin.group, twin.cpu_group
            return
        on_gpu = self._ctx.device.type == "cuda"
        group = self._connect(team, "nccl" if on_gpu else "gloo", team.name)
        alone = team.size == 1 and not on_gpu
        team.cpu_group = group if alone else self._connect(team, "gloo", f"{team.name}_cpu")
        team.group = group
        self._teams[team.ranks] = team

    def _connect(self, team: Communicators, backend: str, label: str) -> dist.ProcessGroup:
        ctx = self._ctx
        if not self._made and not self.private and dist.is_initialized():
            raise Diagnosis(
                f"this process already has a default process group, of world size "
                f"{dist.get_world_size()}, and this group's is {ctx.world_size}. "
                'Use process_group="private" to open one beside it.',
                FailureKind.MISMATCH,
                (ctx.rank,),
            )
        store = dist.PrefixStore(f"coordinator/{label}/{team.ranks[0]}", ctx.store)
        if self._meet_first:  # So that a short set-up timeout never has to cover a slow peer.
            if store.add("arrived", 1) == team.size:
                store.set("met", "")
            store.wait(["met"])
        with self._hosting.around_connect(backend, team.size), self._making_ours():
            group = self._create(team, backend, label, store)
        assert isinstance(group, dist.ProcessGroup)
        self._made.append(group)
        record_starts(group)
        if self._hosting.setup_timeout < self._timeout:
            with self._making_ours():
                group.set_timeout(as_timeout(self._timeout))
        return group

    @contextlib.contextmanager
    def _making_ours(self) -> Iterator[None]:
        """Tells our hooks that it is not the user's code which makes or changes a group."""
        with contextlib.ExitStack() as stack:
            if self._recorder:
                stack.enter_context(self._recorder.groups.making_ours())
            if self._rerouted:
                stack.enter_context(self._rerouted.making_ours())
            yield

    def _create(self, team: Communicators, backend: str, label: str, store: dist.Store) -> object:
        timeout = as_timeout(min(self._hosting.setup_timeout, self._timeout))
        gpu = self._ctx.device if backend == "nccl" else None
        if self.private:
            name = f"{self._name}/{label}/{team.ranks[0]}"
            place = team.rank, team.ranks
            make = partial(private_group, gpu, store, *place, timeout, name, self._interface)
            if self._recorder is None:
                return make()
            return self._recorder.groups.make_private(name, label, team.ranks, make)
        if self._made:
            return dist.new_group(
                list(team.ranks), timeout, backend, use_local_synchronization=True, group_desc=label
            )
        rank, size = team.rank, team.size
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=gpu
        )
        self._owns_default = True
        _never_split_unasked(self._patches)
        return dist.group.WORLD

    def record_all_reduces(self, reducer: Reducer) -> None:
        """Puts the sums of our own all-reduce into the log."""
        if self._recorder:
            log, name, members = self._recorder.log, reducer.team.name, compact(reducer.team.ranks)
            made = Communicator(key_of(CUSTOM, name, members), f"{name}_custom", members, CUSTOM)
            reducer.record(
                log,
                log.collectives(made),
                # It compares sizes by itself, and raises on every member.
                lambda tensor: describe_one("all_reduce", ANY, tensor.shape, tensor.dtype, False),
            )

    def reroute(self, team: Team) -> None:
        """A collective. With "always", torch's all-reduce on this team may take the fast path."""
        if self._rerouted:
            on_gpu = team.device.type == "cuda"
            for group in [team.cpu_group] if on_gpu else [team.group, team.cpu_group]:
                self._rerouted.adopt(group, team.name, team.ranks, team.hosts)

    def interrupt(self, *, abort_nccl: bool) -> None:
        """Wake threads that wait in our all-reduce or in NCCL. gloo wakes only as sockets close."""
        for team in self.teams():
            if team._reducer:
                team._reducer.interrupt()
        if self._rerouted:
            self._rerouted.interrupt()
        for group in self.on_nccl() if abort_nccl else ():
            with log.ignoring("abort a NCCL group", Exception):
                group.abort()

    def destroy(self, *, exiting: bool = False) -> None:
        """Subgroups first, in the same order on every rank."""
        if exiting:  # gloo's destructors sleep for each peer, only to close what the exit will.
            self._undestructed = self._made
        teams, self._teams = self.teams(), {}
        for team in teams:
            if team._reducer:
                team._reducer.close()
            for alias in self.aliases(team):
                alias._reducer = None
                vars(alias).pop("group", None)
                vars(alias).pop("cpu_group", None)
        made, self._made = self._made, []
        self._patches.close()
        if self.private:
            for group in reversed(made):
                group.shutdown()
        owned, self._owns_default = self._owns_default, False
        if owned and dist.is_initialized() and dist.group.WORLD is made[0]:
            dist.destroy_process_group()

    def destruct(self) -> None:
        """What `exiting` put off. It waits for unfinished operations, up to their timeout."""
        self._undestructed = []


def _never_split_unasked(undo: contextlib.ExitStack) -> None:
    """Has later groups connect by themselves, as they do when the world is bound to no GPU.

    torch would split them from a bound world, which takes every rank of it: a group that only its
    members make would hang, and so would one with outsiders. The binding itself must stay, since
    without it nccl2 takes the GPU at `LOCAL_RANK`, which need not be the rank's.
    """
    world = weakref.ref(dist.group.WORLD)

    def sparing_our_world(find: Function) -> Function:
        def find_source(group: Any, *args: Any, **kwargs: Any) -> Any:
            return None if group is world() else find(group, *args, **kwargs)

        return find_source

    wrap("torch.distributed.distributed_c10d._get_split_source", sparing_our_world, undo)
