"""Applies what the group has arranged only to process groups that meet at the group's own store.

A rank may also meet others at a store of its own, as an engine's workers or a trainer that sends
its weights do. torch takes both arrangements from variables, which would hold for those too.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...system.overrides import variables
from ..observe.torch_private import wrap
from ..record.stores import address_of

#: "True" tells torch that the store is running already, so that rank 0 does not host one.
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

Function = Callable[..., Any]


def tell_stores_apart(our_port: int, interface: str, undo: contextlib.ExitStack) -> None:
    """Rank 0 hosts any store but ours, and only groups that meet at ours are put on `interface`."""

    def choosing_the_host(create: Function) -> Function:
        def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
            with variables({AGENT_STORE: str(port == our_port)}):
                return create(hostname, port, *args, **kwargs)

        return create_store

    def choosing_the_interface(create: Function) -> Function:
        signature = inspect.signature(create)

        def create_group(*args: Any, **kwargs: Any) -> Any:
            store = signature.bind(*args, **kwargs).arguments.get("store")
            if os.environ.get(_GLOO_INTERFACE) or address_of(store) != our_port:
                return create(*args, **kwargs)
            with variables({_GLOO_INTERFACE: interface}):
                return create(*args, **kwargs)

        return create_group

    # torch.distributed.rendezvous is a function, which hides the module of that name.
    wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", choosing_the_host, undo)
    wrap(dist.distributed_c10d, "_new_process_group_helper", choosing_the_interface, undo)
