"""Applies what the group has arranged only to process groups that meet at the group's own store.

A rank may also meet others at a store of its own, as an engine's workers or a trainer that sends
its weights do. torch takes both arrangements from variables, which would hold for those too.
"""

import contextlib
import inspect
import os
from collections import Counter
from typing import Any

import torch.distributed as dist

from ...probe.patches import Function, Misfit, wrap
from ...probe.probe import Probe
from ...probe.record.stores import without_prefixes
from ...protocol.messages import Identity
from ...system.overrides import variables
from .lightning import keep_requeue
from .numbering import NumberClaims
from .our_store import OurStore

#: "True" tells torch that the store is running already, so that rank 0 does not host one.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def tell_stores_apart(
    ours: OurStore, group: str, identity: Identity, probe: Probe, undo: contextlib.ExitStack
) -> None:
    """Rank 0 hosts any store but ours, and only groups that meet at ours use our interface."""
    numbers = NumberClaims(group, identity)
    #: By size: the default groups that have met at our store.
    worlds: Counter[int] = Counter()

    def choosing_the_host(create: Function) -> Function:
        def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
            changes = {AGENT_STORE: "False"}
            if ours.is_meant_by(hostname, port):
                hostname, port = ours.address
                # From 2.15 torch also compares the address with these two, which a script may set.
                changes = {AGENT_STORE: "True", "MASTER_ADDR": hostname, "MASTER_PORT": str(port)}
            with variables(changes):
                return create(hostname, port, *args, **kwargs)

        return create_store

    def meeting_at_ours(create: Function) -> Function:
        signature = inspect.signature(create)

        def create_group(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            is_world, size, changes = not given["global_ranks_in_group"], given["group_size"], {}
            if ours.serves(given["store"]):
                changes[_GLOO_INTERFACE] = os.environ.get(_GLOO_INTERFACE) or identity.interface
                if is_world:
                    given["store"] = unused_keys(given["store"], size, given["group_rank"])
                    numbers.note_world_of_one(size, probe)
                    if "SLURM_JOB_ID" in os.environ:
                        keep_requeue(probe, undo)
            if is_world:
                numbers.claim(given)
            with variables(changes):
                return create(*call.args, **call.kwargs)

        return create_group

    def unused_keys(store: dist.Store, size: int, number: int) -> dist.Store:
        """Each default group has the same keys, and would read the addresses of the one before.

        Ranks may have sat out one of another size. The first that has them all keeps torch's
        keys, which any process from outside that joins it uses.
        """
        worlds[size] += 1
        # A wrapper may run one Python after another, each of which counts from the start.
        client: Any = without_prefixes(store)
        turn = client.add(f"coordinator/turn/{identity.rank}/{size}/{worlds[size]}/{number}", 1)
        if worlds[size] == turn == 1 and size >= identity.world_size:
            return store
        return dist.PrefixStore(f"coordinator/{size}/{worlds[size]}/{turn}", store)

    try:
        wrap("torch.distributed.rendezvous._create_c10d_store", choosing_the_host, undo)
        wrap("torch.distributed.distributed_c10d._new_process_group_helper", meeting_at_ours, undo)
    except Misfit as misfit:
        fact = f"stores can't be told apart on this torch ({misfit})"
        probe.tell(fact, "so a second store or a second default group may fail to connect")
