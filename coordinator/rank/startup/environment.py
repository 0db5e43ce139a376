"""Gives a rank the variables that describe its group."""

import contextlib
import os

from ...protocol.messages import Identity, Setup
from ...system.overrides import variables
from . import rendezvous


def apply(identity: Identity, setup: Setup, undo: contextlib.ExitStack, *, private: bool) -> None:
    """With `private` the process may be in another group too, which these variables describe."""
    changes = {
        **identity.environ,
        "MASTER_ADDR": setup.store[0],
        "MASTER_PORT": str(setup.store[1]),
        "GROUP_WORLD_SIZE": str(setup.hosts),
        "TORCHELASTIC_RUN_ID": setup.settings.group,
        # For the rank's child processes. Under torchrun's "True", torch's Python would have nobody
        # host any store. Its native code alone reads "true", and excuses rank 0 from hosting ours.
        rendezvous.AGENT_STORE: "true",
    }
    if private:
        changes = {name: value for name, value in changes.items() if not _describes_group(name)}
        # Ours is given its interface directly under gloo. NCCL chooses one for the whole process.
        changes.pop("GLOO_SOCKET_IFNAME", None)
        if "NCCL_SOCKET_IFNAME" in os.environ or identity.interface == "lo":
            changes.pop("NCCL_SOCKET_IFNAME", None)
    undo.enter_context(variables(changes))


def _describes_group(name: str) -> bool:
    prefixes = ("MASTER_", "TORCHELASTIC_", "ROLE_", "GROUP_")
    return name.startswith(prefixes) or name.removeprefix("LOCAL_") in ("RANK", "WORLD_SIZE")
