"""The built-in phases, as one rank runs them. Each returns plain data for the coordinator."""

import contextlib
import json
import random
import threading
from collections.abc import Callable
from typing import cast

import numpy.random
import torch
import torch.distributed as dist

from ...allreduce.negotiation import negotiate
from ...allreduce.team import Team
from ...model.errors import Diagnosis, FailureKind
from ...probe.torch_private import gloo_of
from ...protocol.messages import Address, Identity, Setup
from ...system.clock import as_timeout
from ...system.overrides import variables
from ..context import Communicators, RankContext
from ..hosting_interface import Hosting
from . import compatibility, device, reachability
from .groups import ProcessGroups


class Phases:
    def __init__(
        self,
        ctx: RankContext,
        identity: Identity,
        setup: Setup,
        hosting: Hosting,
        groups: ProcessGroups,
        undo: contextlib.ExitStack,
        listen: Callable[[], Address],
    ) -> None:
        self._ctx, self._identity, self._setup = ctx, identity, setup
        self._spec, self._hosting = setup.settings.spec, hosting
        self._dtype = cast(str | None, self._spec.dtype)
        self._groups, self._undo, self._listen = groups, undo, listen
        self._kind = "cpu"
        self._has_groups = self._spec.process_group != "none"
        self._directory: dist.Store | None = None
        self._directory_lock = threading.Lock()
        self._ended = False

    def _client(self) -> dist.Store:
        """A hosted rank can't be killed, so it must not retry for long on a store that is gone."""
        limit, address = self._spec.timeouts.collective, self._setup.store
        left = min(self._hosting.setup_timeout, limit)
        # torch retries in native code, so only between attempts can we see that the group ended.
        attempt = self._hosting.first_store_attempt
        while True:
            try:
                timeout = as_timeout(min(attempt, left))
                with self._hosting.around_store_connect():
                    store = dist.TCPStore(*address, timeout=timeout, wait_for_workers=False)
            except dist.DistError:
                if self._ended or attempt >= left:
                    raise
                left, attempt = left - attempt, 2 * attempt
            else:
                store.set_timeout(as_timeout(limit))
                return store

    def lookup(self, rank: int) -> Address:
        """Where a peer listens. On a client of its own: one that waits blocks its other users."""
        with self._directory_lock:
            self._directory = self._directory or self._client()
            host, port = json.loads(self._directory.get(f"coordinator/peer/{rank}"))
        return str(host), int(port)

    def forget_store(self) -> None:
        self._directory, self._ended = None, True
        vars(self._ctx).pop("store", None)

    def enter_thread(self) -> None:
        """The current CUDA device is per thread."""
        if (current := getattr(self._ctx, "device", None)) and current.type == "cuda":
            torch.cuda.set_device(current)

    def finish_gpu_work(self) -> None:
        """While every rank is still there, so that a collective that one has skipped shows."""
        if (current := self._ctx.device).type == "cuda" and self._has_groups:
            self._hosting.synchronize(current)

    def preflight(self) -> dict[str, str]:
        ctx, several_hosts = self._ctx, self._setup.hosts > 1
        if several_hosts:
            reachability.check_store(self._identity, self._setup)
        ctx.store = self._client()
        ctx.store.set(f"coordinator/peer/{ctx.rank}", json.dumps(self._listen()))
        if several_hosts:
            reachability.check_hosts(self._identity, self._setup, ctx.store)
            ctx.store.set(f"coordinator/host/{ctx.rank}", str(self._identity.host_index))
        self._kind = device.resolve_kind(self._spec.device)
        return compatibility.gather(self._kind)

    def device(self) -> dict[str, object]:
        share = self._spec.share_gpus and self._kind == "cuda"
        self._ctx.device = claimed = device.claim(self._kind, self._identity, self._hosting, share)
        if share:
            self._undo.enter_context(variables(device.sharing_variables(self._identity)))
        device.check_dtype(claimed, self._dtype)
        device.exercise(claimed, self._dtype)
        return device.describe(claimed)

    def process_group(self) -> None:
        if self._has_groups:
            self._groups.make(self._ctx.world)

    def warmup(self) -> None:
        if self._has_groups:
            self._check_sum(self._ctx.world)

    def model_parallel(self) -> None:
        ctx = self._ctx
        for team in (ctx.tp, ctx.pp, ctx.dp) if self._has_groups else ():
            self._groups.make(team)
            if 1 < team.size < ctx.world_size:
                self._check_sum(team)  # NCCL connects on first use, which belongs inside a phase.

    def _check_sum(self, team: Communicators) -> None:
        expected = team.size * (team.size + 1) // 2
        for group, place in ((team.group, self._ctx.device), (team.cpu_group, "cpu")):
            value = torch.tensor([team.rank + 1], dtype=torch.int64, device=place)
            dist.all_reduce(value, group=group)
            if value.item() != expected:
                raise Diagnosis(
                    f"an all-reduce on {team.name} ({place}) gave {value.item()}, not {expected}",
                    FailureKind.MISMATCH,
                )

    def custom_all_reduce(self) -> tuple[str | None, str | None]:
        """The path of the tensor-parallel group, or of the world if that has one rank."""
        ctx, mode = self._ctx, self._spec.custom_all_reduce
        why = "there is one rank" if self._has_groups else 'process_group is "none"'
        outcome: tuple[str | None, str | None] = None, why
        for team in (team for team in self._groups.teams() if team.size > 1):
            choice = negotiate(members := self._team(team), mode)
            self._groups.reroute(members)
            if choice.reducer:
                self._groups.record_all_reduces(choice.reducer)
            for alias in self._groups.aliases(team):
                alias._reducer = choice.reducer
            if team.ranks in (ctx.world.ranks, ctx.tp.ranks):
                outcome = choice.path, choice.reason
            if choice.reason and team.rank == 0 and mode != "off":
                ctx._notice(f"the all-reduce of {team.name} uses {choice.path}: {choice.reason}")
        ctx._probe.log.forget_all_reduces()  # So far they were our own checks.
        return outcome

    def _team(self, team: Communicators) -> Team:
        hosts = (0,) * team.size
        if self._setup.hosts > 1:
            keys = [f"coordinator/host/{rank}" for rank in team.ranks]
            hosts = tuple(map(int, self._ctx.store.multi_get(keys)))
        timeout, gloo = self._spec.timeouts.collective, gloo_of(team.cpu_group)
        group, cpu_group, device = team.group, team.cpu_group, self._ctx.device
        return Team(
            team.name, team.rank, team.ranks, hosts, group, cpu_group, device, timeout, gloo
        )

    def worker(self) -> None:
        """What comes before the worker is built."""
        dtype, seed, undo = self._dtype, self._spec.seed, self._undo
        if dtype is not None:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(getattr(torch, dtype))
        if seed is not None:
            undo.callback(random.setstate, random.getstate())
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if (place := self._ctx.device).type == "cuda":
                undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(place), place)
                torch.cuda.manual_seed(seed)
            random.seed(seed)
            numpy.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
