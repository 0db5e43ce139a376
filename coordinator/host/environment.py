"""The variables that a rank starts with."""

import os
import pwd
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..protocol.messages import Launch, Location
from ..system import log
from ..system.cgroup import usable_cpus

_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
_NCCL_SITE_FILE = Path("/etc/nccl.conf")


def for_process(launch: Launch) -> dict[str, str]:
    """What a process of ours has, and a hosted rank leaves to its owner."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // len(launch.slots)))}
    restarts = {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    return {**threads, **launch.environ, **restarts}


def for_rank(launch: Launch, interface: str, local_rank: int) -> dict[str, str]:
    """What the group adds, wherever the rank lives."""
    slot = launch.slots[local_rank]
    role = {"ROLE_NAME": "default", "ROLE_RANK": str(slot.rank)}
    role["ROLE_WORLD_SIZE"] = str(launch.world_size)
    network = _network(launch, interface, launch.environ | slot.env)
    return {**network, **role, **slot.env, **_place(launch, slot.rank, local_rank)}


def _network(launch: Launch, interface: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The backends' interfaces: the spec's, else what the user or the site chose, else ours."""
    ours = {"GLOO_SOCKET_IFNAME": interface, _NCCL_INTERFACE: f"={interface}"}
    if launch.interface:
        return ours
    inherited = {name: launch.environ[name] for name in ours if name in launch.environ}
    if launch.address is None:  # Ours is loopback, where a rank's groups with other hosts can't be.
        return inherited
    if _nccl_files_choose(environ, launch.cwd):  # NCCL lets any variable overrule its files.
        del ours[_NCCL_INTERFACE]
    return ours | inherited


def _nccl_files_choose(environ: Mapping[str, str], cwd: str | None) -> bool:
    """Whether a configuration file that NCCL will read on this host names an interface."""
    files, lines = [_NCCL_SITE_FILE], []
    if named := environ.get("NCCL_CONF_FILE"):
        files.append(Path(cwd or "", named))
    else:
        with log.ignoring("find the user's home", KeyError):  # NCCL does not read HOME.
            files.append(Path(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf"))
    for file in files:
        with log.ignoring(f"read {file}", OSError):
            lines += file.read_text(errors="replace").splitlines()
    return any(line.startswith(f"{_NCCL_INTERFACE}=") for line in lines)


def in_common(envs: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """What a template has, from which processes with these variables are forked."""
    first, *others = (env.items() for env in envs)
    return dict(item for item in first if all(item in other for other in others))


def for_template(launch: Launch) -> dict[str, str]:
    """The same for a group of one host that is yet to be launched."""
    base, interface = for_process(launch), launch.interface or "lo"
    slots = (at for at, slot in enumerate(launch.slots) if slot.location is Location.PROCESS)
    return in_common([base | for_rank(launch, interface, at) for at in slots] or [launch.environ])


def _place(launch: Launch, rank: int, local_rank: int) -> dict[str, str]:
    """torchrun's variables. The rank adds the store's address when it learns it."""
    ranks = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": launch.world_size}
    host = {"GROUP_RANK": launch.host_index, "LOCAL_WORLD_SIZE": len(launch.slots)}
    return {name: str(value) for name, value in (ranks | host).items()}
