"""Applies what the group has arranged only to process groups that meet at the group's own store.

A rank may also meet others at a store of its own, as an engine's workers or a trainer that sends
its weights do. torch takes both arrangements from variables, which would hold for those too.
"""

import contextlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...protocol.messages import Address, Identity
from ...system.overrides import variables
from ..observe.torch_private import wrap
from ..record.stores import address_of

#: "True" tells torch that the store is running already, so that rank 0 does not host one.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

Function = Callable[..., Any]


def tell_stores_apart(ours: Address, identity: Identity, undo: contextlib.ExitStack) -> None:
    """Rank 0 hosts any store but ours, and only groups that meet at ours are put on our interface.

    The port that the user gave for the store leads to ours, wherever that listens.
    """
    our_port = ours[1]
    #: By size: the default groups that have met at our store.
    worlds: Counter[int] = Counter()

    def choosing_the_host(create: Function) -> Function:
        def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
            if port == identity.master_port:
                hostname, port = ours
            with variables({AGENT_STORE: str(port == our_port)}):
                return create(hostname, port, *args, **kwargs)

        return create_store

    def meeting_at_ours(create: Function) -> Function:
        signature = inspect.signature(create)

        def create_group(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            if (address_of(given.get("store")) or (0, 0))[1] != our_port:
                return create(*args, **kwargs)
            if not given["global_ranks_in_group"]:
                given["store"] = unused_keys(given["store"], given["group_size"])
            with variables(
                {_GLOO_INTERFACE: os.environ.get(_GLOO_INTERFACE) or identity.interface}
            ):
                return create(*call.args, **call.kwargs)

        return create_group

    def unused_keys(store: dist.Store, size: int) -> dist.Store:
        """Each default group has the same keys, and would read the addresses of the one before.

        Ranks may have sat out one of another size. The first that has them all keeps torch's
        keys, which any process from outside that joins it uses.
        """
        worlds[size] += 1
        first = worlds[size] == 1 and size >= identity.world_size
        return store if first else dist.PrefixStore(f"coordinator/{size}/{worlds[size]}", store)

    # torch.distributed.rendezvous is a function, which hides the module of that name.
    wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", choosing_the_host, undo)
    wrap(dist.distributed_c10d, "_new_process_group_helper", meeting_at_ours, undo)
