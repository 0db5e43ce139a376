"""The variables that a rank starts with."""

from collections.abc import Iterable, Mapping

from ..protocol.messages import Launch, Location
from ..system.cgroup import usable_cpus


def for_process(launch: Launch) -> dict[str, str]:
    """What a process of ours has, and a hosted rank leaves to its owner."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // len(launch.slots)))}
    restarts = {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    return {**threads, **launch.environ, **restarts}


def for_rank(launch: Launch, interface: str, local_rank: int) -> dict[str, str]:
    """What the group adds, wherever the rank lives."""
    network = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    # A group of one host is on loopback, where its ranks' own groups with other hosts can't be.
    defaults = {} if launch.address is None else network
    inherited = {**defaults, **{n: launch.environ[n] for n in network if n in launch.environ}}
    slot = launch.slots[local_rank]
    chosen = network if launch.interface else inherited
    role = {"ROLE_NAME": "default", "ROLE_RANK": str(slot.rank)}
    role["ROLE_WORLD_SIZE"] = str(launch.world_size)
    return {**chosen, **role, **slot.env, **_place(launch, slot.rank, local_rank)}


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
