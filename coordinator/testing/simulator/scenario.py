"""What happens in one simulated run. Everything is drawn from the seed."""

import random
from typing import NamedTuple

from ...model.spec import BUILT_IN_PHASES, Timeouts

#: Seconds. Three harmless delays on end still fit inside every limit below.
HARMLESS_DELAY = 0.6
LIMIT = 4.0
_LIMITS = {"phase": LIMIT, "call": LIMIT, "drain": LIMIT, "heartbeat": 3.0, "deadlock": 1.5}

#: Faults that fire on a rank as it runs a step.
_IN_PHASE = ("raise", "raise_late", "exit", "segfault", "hang", "skip", "slow", "loading")
_IN_CALL = (*_IN_PHASE, "handler_raises", "hold", "recover", "recover_early")
_IN_CLOSE = ("raise", "exit", "segfault", "hang", "slow", "hold")
#: Faults that fire at a moment of their own.
_TIMED = (
    *("kill", "kill", "stop", "pause", "unreapable"),
    *("crash", "partition", "blip", "template"),
    *("abort", "stall"),
)
COLLECTIVE_PHASES = ("process_group", "warmup", "model_parallel", "custom_all_reduce")


class SimFault(NamedTuple):
    kind: str
    #: For a fault of a host, any of its ranks.
    rank: int
    #: The name of the step that it waits for.
    step: str | None = None
    #: Or it comes `delay` after the coordinator's nth send; 0 means after the order to kill.
    send: int | None = None
    delay: float = 0.0


class SimRequest(NamedTuple):
    """One thing that the caller does."""

    #: "call", "script", "drain", "inspect", "idle" or "close".
    kind: str
    name: str = ""
    #: Whether the caller waits for the answer before it goes on.
    awaited: bool = True
    ranks: tuple[int, ...] | None = None
    collective: bool = False
    #: The depth of the chain of peer messages that the step sets off.
    hops: int = 0
    #: The caller first waits for all that it has asked so far.
    alone: bool = False
    #: Some of its ranks return a future.
    deferred: bool = False


class Scenario(NamedTuple):
    hosts: tuple[tuple[int, ...], ...]
    phases: tuple[str, ...]
    requests: tuple[SimRequest, ...]
    faults: tuple[SimFault, ...]
    timeouts: Timeouts
    #: The usual one-way delay between the coordinator and a host.
    latency: float = 0.0005

    @property
    def world_size(self) -> int:
        return sum(map(len, self.hosts))


def draw(rng: random.Random) -> Scenario:
    sizes = [rng.randint(1, 3) for _ in range(rng.choice((1, 2, 2, 3, 4)))]
    ranks = iter(rng.sample(range(sum(sizes)), sum(sizes)))
    hosts = tuple(tuple(sorted(next(ranks) for _ in range(size))) for size in sizes)
    phases = ("preflight", *(name for name in BUILT_IN_PHASES[2:] if rng.random() < 0.3))
    requests = [_request(rng, f"call{i}", sum(sizes)) for i in range(rng.randint(0, 5))]
    if rng.random() < 0.1:
        requests = [SimRequest("script", "script", collective=rng.random() < 0.8)]
    requests.append(SimRequest("close", "close", hops=rng.choice((0, 0, 2))))
    count = rng.choice((0, 1, 1, 1, 2, 2, 3))
    faults = tuple(_fault(rng, sum(sizes), phases, requests) for _ in range(count))
    if any(fault.kind == "loading" for fault in faults):
        # Progress extends a call's deadline, but not that of a drain that waits for the call.
        ends = ("drain", "close")
        requests = [r._replace(awaited=True, alone=True) if r.kind in ends else r for r in requests]
    timeouts = Timeouts(phases={"worker": LIMIT}, grace=rng.choice((0, 0, 0.5)), **_LIMITS)
    latency = rng.choice((0.0001, 0.002, 0.02))
    return Scenario(hosts, phases, tuple(requests), faults, timeouts, latency)


def _request(rng: random.Random, name: str, world_size: int) -> SimRequest:
    kind = rng.choice(("call", "call", "call", "call", "drain", "inspect", "idle"))
    awaited = rng.random() < 0.5
    if kind != "call":
        return SimRequest(kind, name, awaited)
    call = SimRequest(kind, name, awaited, hops=rng.choice((0, 0, 1, 3)))
    call = call._replace(deferred=rng.random() < 0.3)
    if rng.random() < 0.25:
        some = tuple(rng.sample(range(world_size), rng.randint(1, world_size)))
        return call._replace(ranks=some)
    return call._replace(collective=rng.random() < 0.7)


def _fault(
    rng: random.Random, world_size: int, phases: tuple[str, ...], requests: list[SimRequest]
) -> SimFault:
    rank, chance = rng.randrange(world_size), rng.random()
    calls = [request for request in requests if request.kind in ("call", "script")]
    if chance < 0.01:
        return SimFault("no_room", rank)
    if chance < 0.03:
        return SimFault("disagree", rank, "preflight")
    if chance < 0.2:
        phase = rng.choice(("launch", *phases))
        return SimFault(rng.choice(_IN_PHASE), rank, phase)
    if chance < 0.25:
        return SimFault(rng.choice(_IN_CLOSE), rank, "close")
    if chance < 0.55 and calls:
        call = rng.choice(calls)
        kinds = _IN_CALL if call.kind == "call" else _IN_PHASE
        return SimFault(rng.choice(kinds), rng.choice(call.ranks or (rank,)), call.name)
    sends = len(phases) + len(requests) + 8
    send = 0 if rng.random() < 0.15 else rng.randint(1, sends)
    return SimFault(rng.choice(_TIMED), rank, None, send, rng.random() * rng.choice((0.002, 0.05)))
