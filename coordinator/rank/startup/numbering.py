"""Refuses a process group that two ranks join under one number.

torch does not check. The two overwrite each other's address in the store, and the job then hangs,
or goes on as several smaller ones that each take themselves for the whole.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ...model.errors import Diagnosis, FailureKind
from ...model.text import name_ranks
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

    def _collision(self, ranks: list[int], number: int, size: int) -> Diagnosis:
        message = (
            f"{name_ranks(ranks)} both gave init_process_group rank={number}, with "
            f"world_size={size}; the job has {self._identity.world_size} ranks\n"
            "Leave both arguments out, or take them from RANK and WORLD_SIZE. LOCAL_RANK repeats "
            "on each host, and SLURM_PROCID counts Slurm's tasks, of which each runs several ranks."
        )
        renumbered = tuple(rank for rank in ranks if rank != number)
        return Diagnosis(message, FailureKind.MISMATCH, renumbered)
