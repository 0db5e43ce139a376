"""What runs on the cluster's nodes: our actor, and the functions sent into the user's actors."""

import contextlib
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import ray

from ...host.keeper import SWEEP_LIMIT
from ...model.version import VERSION
from ...system.processes import wait_for_exit
from ...system.syscalls import pidfd_open
from ...system.threads import daemon_thread
from ...wire.auth import Endpoint
from ..agents import AgentProcess
from .address import routable_address
from .workdir import Asked, Workdir, choose_workdir


class ProcessId(NamedTuple):
    pid: int
    #: Equal for processes that share sockets on loopback, pids and the right to read /proc.
    namespaces: tuple[object, ...]


def process_id() -> ProcessId:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = (os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "pid"))
    return ProcessId(os.getpid(), (boot, os.geteuid(), *spaces))


class AgentInfo(NamedTuple):
    """A listening agent, and what its ranks inherit."""

    endpoint: Endpoint
    secret: bytes
    address: str
    workdir: Workdir
    keeper: int


class NodeActor:
    """Holds one node's agent. Ray carries it there; all traffic then goes to the agent directly."""

    def __init__(self) -> None:
        self._agent: AgentProcess | None = None
        self._watching = False

    def version(self) -> str:
        return VERSION

    def open(
        self, caller: ProcessId, own: str, others: Sequence[str], folder: str | None, asked: Asked
    ) -> AgentInfo:
        address = routable_address(own, others)
        beside_caller = process_id().namespaces == caller.namespaces
        if beside_caller and not self._watching:
            # Ray learns of an owner's death from a socket, which a child of it may keep open.
            self._watching = True
            _exit_with(caller.pid)
        if self._agent is None or not self._agent.alive:
            self.stop()
            self._agent = AgentProcess(None if beside_caller else address)
        agent, workdir = self._agent, choose_workdir(folder, asked)
        return AgentInfo(agent.endpoint, agent.secret, address, workdir, agent.pid)

    def stop(self) -> tuple[int, ...]:
        agent, self._agent = self._agent, None
        return agent.stop() if agent else ()


class PlacementOwner:
    """Makes placement groups for a caller that is itself an actor or a task.

    Ray removes a placement group when the job that made it ends, which may be long after such a
    caller has died. The exception is one made by a detached actor, which goes with that actor.
    """

    def __init__(self, caller: ProcessId) -> None:
        if process_id().namespaces != caller.namespaces:
            raise RuntimeError("the caller is in another container, so it can't be watched")
        _exit_with(caller.pid)

    def reserve(self, **options: Any) -> object:
        return ray.util.placement_group(**options)

    def stop(self) -> tuple[int, ...]:
        return ()


def _exit_with(pid: int) -> None:
    pidfd = pidfd_open(pid)  # Here, so that the actor fails if it can't watch the caller.
    daemon_thread("caller-watch", lambda: wait([pidfd]) and os._exit(0)).start()


def wait_for_keeper(keeper: int) -> tuple[int, ...]:
    """Stands in for the `stop` of an actor that has died. Its keeper ends once it has swept."""
    return () if wait_for_exit(keeper, SWEEP_LIMIT + 1) else (keeper,)


def assigned_gpus() -> list[str]:
    """Entries for CUDA_VISIBLE_DEVICES: indices or UUIDs, as the node was started with."""
    return list(ray.get_runtime_context().get_accelerator_ids()["GPU"])


class ActorInfo(NamedTuple):
    """What decides whether and where an actor can be a rank."""

    node: str
    hosts_a_rank: bool
    #: The size of torch's default group in the actor, if it has one.
    default_group: int | None


def describe_actor(_actor: object) -> ActorInfo:
    hosted = sys.modules.get("coordinator.rank.hosting.hosted")
    taken = hosted is not None and not hosted.is_vacant()
    dist = sys.modules.get("torch.distributed")
    size = None
    with contextlib.suppress(AttributeError):  # Not imported, or still being imported.
        size = dist.get_world_size() if dist and dist.is_initialized() else None
    return ActorInfo(ray.get_runtime_context().get_node_id(), taken, size)


def become_rank(actor: Any, endpoint: Endpoint, secret: bytes, rank: int) -> None:
    from ...rank.hosting.hosted import ActorThread

    ActorThread.attach(endpoint, secret, rank, worker=actor)


def wait_for_release(_actor: object) -> None:
    """Returns once an ending rank has given the actor back."""
    from ...rank.hosting.hosted import is_vacant

    is_vacant()
