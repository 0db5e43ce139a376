"""Refuses a process group that two ranks join under one number.

torch does not check. The two overwrite each other's address in the store, and the job then hangs,
or goes on as several smaller ones that each take themselves for the whole.
"""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ...model.errors import Diagnosis, FailureKind
from ...model.text import name_ranks
from ...probe.probe import Probe
from ...probe.record.groups import PRETENDING
from ...probe.record.stores import address_of, without_prefixes
from ...protocol.messages import Identity


class NumberClaims:
    def __init__(self, group: str, identity: Identity) -> None:
        self._group, self._identity = group, identity
        #: By store and size: the worlds that this rank has joined.
        self._joined: Counter[tuple[object, int]] = Counter()

    def claim(self, given: Mapping[str, Any]) -> None:
        """Takes this rank's number in the world that torch is about to make from `given`.

        The claim lies beside torch's own keys, so it can only collide where those would.
        """
        store, number, size = given["store"], given["group_rank"], given["group_size"]
        shared = isinstance(without_prefixes(store), dist.TCPStore | dist.FileStore)
        meets = given["backend"] not in PRETENDING and not given.get("enable_reconfigure")
        if size < 2 or not (shared and meets):
            return
        kind = address_of(store), size
        self._joined[kind] += 1
        world = f"{given['group_name']}/{size}/{self._joined[kind]}"
        key, own = f"coordinator/{self._group}/number/{world}/{number}", self._identity.rank
        holder = int(store.compare_set(key, "", str(own)))
        if holder != own:
            raise self._collision(sorted((holder, own)), number, size)

    def note_world_of_one(self, size: int, probe: Probe) -> None:
        """With one Slurm task, its variables make each rank a job by itself.

        That may also be meant, and nothing collides, so it is only told.
        """
        ranks = self._identity.world_size
        if size == 1 < ranks and self._identity.rank and os.environ.get("SLURM_NTASKS") == "1":
            probe.tell(
                f"several of the {ranks} ranks gave init_process_group rank=0, with world_size=1",
                "so each works alone. If the script reads SLURM_PROCID and SLURM_NTASKS, which "
                "count Slurm's tasks, have it read RANK and WORLD_SIZE",
            )

    def _collision(self, ranks: list[int], number: int, size: int) -> Diagnosis:
        message = (
            f"{name_ranks(ranks)} both gave init_process_group rank={number}, with "
            f"world_size={size}; the job has {self._identity.world_size} ranks\n"
            "Leave both arguments out, or take them from RANK and WORLD_SIZE. LOCAL_RANK repeats "
            "on each host, and SLURM_PROCID counts Slurm's tasks, of which each runs several ranks."
        )
        renumbered = tuple(rank for rank in ranks if rank != number)
        return Diagnosis(message, FailureKind.MISMATCH, renumbered)
