"""Chooses a team's all-reduce. Whatever can fail on one member is voted on before the next step."""

import os
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..model.errors import Diagnosis, FailureKind
from . import barrier, segment, signature, symmetric
from .arena import Arena
from .hierarchical import SWAP_BYTES, HierarchicalReducer
from .reducer import Reducer, SharedMemoryReducer
from .selftest import SMALL, Factors, Round, SelfTest, refuse_if, shared_memory_rounds
from .team import Team
from .vote import Unsupported, VoteLost, vote

Mode = Literal["auto", "always", "require", "off"]

#: Members begin the self-test together, so a wait this long means that wake-ups do not arrive.
_SELF_TEST_TIMEOUT = 20.0
_CPU = torch.device("cpu")
_FAILED = "failed the self-test"


@dataclass(frozen=True)
class Choice:
    #: None where the process group does the work.
    reducer: Reducer | None
    #: "shared_memory", "hierarchical", "symmetric_memory", "gloo" or "nccl".
    path: str
    #: Why this is not a fast path.
    reason: str | None = None


def negotiate(team: Team, mode: Mode) -> Choice:
    """A collective, for teams of two or more. Every member gets the same path and reason."""
    fallback = "nccl" if team.device.type == "cuda" else "gloo"
    if reason := reason_not_to_try(mode, team.device.type, team.hosts):
        return Choice(None, fallback, reason)
    try:
        return set_up_gpus(team) if team.device.type == "cuda" else _set_up_cpus(team)
    except VoteLost as lost:
        reason, culprits = str(lost), lost.ranks
    if mode == "require":
        message = f'custom_all_reduce is "require", but in group {team.name} {reason}'
        raise Diagnosis(message, FailureKind.EXCEPTION, culprits)
    return Choice(None, fallback, reason)


def reason_not_to_try(mode: Mode, device_type: str, hosts: tuple[int, ...]) -> str | None:
    if mode == "off":
        return 'custom_all_reduce is "off"'
    if device_type == "cuda" and len(set(hosts)) > 1:
        return "symmetric memory does not reach across hosts"
    if mode == "require":
        return None
    if device_type == "cuda":
        return 'symmetric memory has not yet run on GPUs; custom_all_reduce="require" selects it'
    if len(set(hosts)) == len(hosts):
        return "no two ranks share a host"
    return None


def _set_up_cpus(team: Team) -> Choice:
    arena, factors = _tested_arena(team)
    if len(team.leaders) == 1:
        return Choice(SharedMemoryReducer(team, arena), "shared_memory")
    reducer = HierarchicalReducer(team, arena)
    rounds = [(torch.bfloat16, SMALL), (torch.int32, SMALL), (torch.int32, SWAP_BYTES // 4 + SMALL)]
    _test_reducer(reducer, rounds, factors)
    return Choice(reducer, "hierarchical")


def set_up_gpus(team: Team) -> Choice:
    kernels = symmetric.connect(team)
    arena, factors = _tested_arena(team)
    reducer = symmetric.SymmetricReducer(team, arena, kernels)
    _test_reducer(reducer, symmetric.symmetric_rounds(), factors)
    return Choice(reducer, "symmetric_memory")


def _tested_arena(team: Team) -> tuple[Arena, Factors]:
    arena = _share_memory(team)
    factors = Factors(team)
    vote(team, _FAILED, lambda: _test_arena(arena, factors))
    arena.barrier.timeout = team.timeout
    return arena, factors


def _share_memory(team: Team) -> Arena:
    neighbours = team.neighbours
    layout = segment.Layout(len(neighbours), team.size)
    descriptors: list[int] = []
    arenas: list[Arena] = []

    def offer() -> str | None:
        if team.rank != neighbours[0]:
            return None
        descriptor, address = segment.create(layout.total_bytes)
        descriptors.append(descriptor)
        barrier.initialise(segment.attach(address, layout.slot_set(0)), layout)
        return address

    def attach() -> None:
        memory = segment.attach(addresses[neighbours[0]], layout.total_bytes)
        timeout = min(team.timeout, _SELF_TEST_TIMEOUT)
        arenas.append(Arena(memory, layout, neighbours.index(team.rank), timeout))

    try:
        addresses = vote(team, "could not create shared memory", offer)
        vote(team, "could not open the shared memory", attach)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return arenas.pop()


def _test_arena(arena: Arena, factors: Factors) -> None:
    def reduce(tensor: Tensor) -> None:
        if arena.sum(tensor, signature.encode(tensor.numel(), tensor.dtype, True)):
            raise Unsupported("a peer's signature was read wrongly")

    if arena.layout.members == 1:
        return
    try:
        test = SelfTest(shared_memory_rounds(arena.layout), _CPU)
        fault = test.run(reduce, factors.own, factors.host)
    except Exception:
        arena.barrier.abandon()  # Peers are waiting for us; bring them to the vote.
        raise
    refuse_if(fault)


def _test_reducer(reducer: Reducer, rounds: list[Round], factors: Factors) -> None:
    team = reducer.team
    tests: list[SelfTest] = []
    vote(team, _FAILED, lambda: tests.append(SelfTest(rounds, team.device)))
    # An exception from here leaves the transport half used, with no falling back to it.
    fault = tests[0].run(reducer.reduce, factors.own, factors.team)
    vote(team, _FAILED, lambda: refuse_if(fault))
