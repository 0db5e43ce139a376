"""Gives a rank the environment, directory and import path that it should have been born with."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping

from ...protocol.messages import Identity, Setup
from . import rendezvous


def _apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def set_variables(changes: Mapping[str, str | None], undo: contextlib.ExitStack) -> None:
    """`undo` puts back each one that nobody has changed again."""
    before = {name: os.environ.get(name) for name in changes}
    undo.callback(
        lambda: _apply({n: old for n, old in before.items() if os.environ.get(n) == changes[n]})
    )
    _apply(changes)


def apply(identity: Identity, setup: Setup, undo: contextlib.ExitStack) -> None:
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
    if identity.hosted and setup.settings.process_group == "private":
        # The process may be a rank of another group, which these variables describe.
        changes = {name: value for name, value in changes.items() if not _describes_group(name)}
        # Ours is given its interface directly under gloo. NCCL chooses one for the whole process.
        changes.pop("GLOO_SOCKET_IFNAME", None)
        if "NCCL_SOCKET_IFNAME" in os.environ or identity.interface == "lo":
            changes.pop("NCCL_SOCKET_IFNAME", None)
    else:
        rendezvous.tell_stores_apart(setup.store[1], identity.interface, undo)
    set_variables(changes, undo)
    if not identity.hosted:
        if identity.cwd:
            os.chdir(identity.cwd)
        sys.path[:] = identity.path
        importlib.invalidate_caches()


def _describes_group(name: str) -> bool:
    prefixes = ("MASTER_", "TORCHELASTIC_", "ROLE_", "GROUP_")
    return name.startswith(prefixes) or name.removeprefix("LOCAL_") in ("RANK", "WORLD_SIZE")
