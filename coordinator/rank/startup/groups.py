"""Makes and destroys a rank's process groups."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from ...model.errors import Diagnosis, FailureKind
from ...system.syscalls import timer_slack
from ..context import Communicators, RankContext
from ..observe.torch_private import private_group, record_starts, set_group_timeout
from .environment import set_variables

#: torch has no "never", and overflows on much more than this.
_LONGEST = 20 * 86400.0
_GLOO_SLACK = 0.09
#: The most that the slack may delay a timeout, at which gloo closes its connections one by one.
_MOST_DELAY = 2.0
#: With either on, torch aborts the process when NCCL fails. A hosted rank's is not ours to end.
_ENDS_THE_PROCESS = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING")


def as_timeout(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _LONGEST))


class ProcessGroups:
    """In "default" mode torch's registry knows the groups. In "private" mode only we do."""

    def __init__(self, ctx: RankContext) -> None:
        self._ctx = ctx
        #: Limits the connecting of each group, on a rank that nobody can kill.
        self.setup_timeout: float | None = None
        #: The group is closing cleanly, so nothing needs to be aborted.
        self.leaving = False
        #: The size of the gloo group that is connecting, or 0.
        self.connecting = 0
        self.private = self._owns_default = self._meet_first = False
        self._timeout, self._name, self._interface = 0.0, "", ""
        self._made: list[dist.ProcessGroup] = []
        self._undestructed: list[dist.ProcessGroup] = []
        self._teams: dict[tuple[int, ...], Communicators] = {}

    def configure(
        self, *, name: str, private: bool, timeout: float, interface: str, meet_first: bool
    ) -> None:
        self._name, self.private, self._timeout = name, private, timeout
        self._interface, self._meet_first = interface, meet_first

    def teams(self) -> list[Communicators]:
        """One for each distinct set of ranks."""
        return list(self._teams.values())

    def aliases(self, team: Communicators) -> Iterator[Communicators]:
        ctx = self._ctx
        return (each for each in (ctx.world, ctx.tp, ctx.pp, ctx.dp) if each.ranks == team.ranks)

    def make(self, team: Communicators) -> None:
        """Give `team` its two communicators, or those of a team with the same ranks."""
        if twin := self._teams.get(team.ranks):
            team.group, team.cpu_group = twin.group, twin.cpu_group
            return
        on_gpu = self._ctx.device.type == "cuda"
        group = self._calmly(team, "nccl" if on_gpu else "gloo", team.name)
        alone = team.size == 1 and not on_gpu
        team.cpu_group = group if alone else self._calmly(team, "gloo", f"{team.name}_cpu")
        team.group = group
        self._teams[team.ranks] = team

    def _calmly(self, team: Communicators, backend: str, label: str) -> dist.ProcessGroup:
        """gloo's thread wakes every 10 ms for nothing. With slack it wakes mostly for data.

        Closing a connection waits for one such wake-up, so this is only for a rank that will exit
        and leave the closing to the kernel.
        """
        with contextlib.ExitStack() as meanwhile:
            if backend == "gloo" and self.setup_timeout is None:
                meanwhile.enter_context(timer_slack(min(_GLOO_SLACK, _MOST_DELAY / team.size)))
            elif backend == "nccl" and self.setup_timeout is not None:
                set_variables({n: os.environ.get(n, "0") for n in _ENDS_THE_PROCESS}, meanwhile)
            return self._connect(team, backend, label)

    def _connect(self, team: Communicators, backend: str, label: str) -> dist.ProcessGroup:
        ctx = self._ctx
        first = not self._made and not self.private
        if first and dist.is_initialized():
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
        timeout = as_timeout(min(self.setup_timeout or self._timeout, self._timeout))
        self.connecting = team.size if backend == "gloo" else 0
        gpu = ctx.device if backend == "nccl" else None
        if self.private:
            name = f"{self._name}/{label}/{team.ranks[0]}"
            group = private_group(gpu, store, team.rank, team.ranks, timeout, name, self._interface)
        elif first:
            dist.init_process_group(
                backend,
                store=store,
                rank=ctx.rank,
                world_size=ctx.world_size,
                timeout=timeout,
                device_id=gpu,
            )
            self._owns_default, group = True, dist.group.WORLD
        else:
            group = dist.new_group(
                list(team.ranks), timeout, backend, use_local_synchronization=True, group_desc=label
            )
        self.connecting = 0
        assert isinstance(group, dist.ProcessGroup)
        self._made.append(group)
        record_starts(group)
        if self.setup_timeout:
            set_group_timeout(group, as_timeout(self._timeout))
        return group

    def interrupt(self) -> None:
        """Wake threads that wait in our all-reduce or in NCCL. gloo wakes only as sockets close."""
        for team in self.teams():
            if team._reducer:
                team._reducer.interrupt()
        for group in list(self._made):
            if not self.leaving and group.name().startswith("nccl"):
                with contextlib.suppress(Exception):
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
        if self.private:
            for group in reversed(made):
                group.shutdown()
        owned, self._owns_default = self._owns_default, False
        if owned and dist.is_initialized() and dist.group.WORLD is made[0]:
            dist.destroy_process_group()

    def destruct(self) -> None:
        """What `exiting` put off. It waits for unfinished operations, up to their timeout."""
        self._undestructed = []
