"""One chaos run, drawn from its seed. The seed fixes the plan; the kernel still picks the races."""

import random
from typing import NamedTuple

from coordinator import GroupSpec, Timeouts
from coordinator.model.spec import BUILT_IN_PHASES
from coordinator.testing.faults import KINDS, PROCESS_KINDS, Fault

#: The deadline for whatever is meant to miss one. Every other limit is generous, for loaded CPUs.
SHORT = 2.0
GENEROUS = 60.0
CALLS = ("reduce", "tokens", "scatter")
MOMENTS = ("start", *BUILT_IN_PHASES[1:], *("calls", "stream", "messages", "drain", "close") * 2)
#: Strikes after which the next run starts cold, which costs ten warm runs.
COLD = (("template", "kill"), ("agent", "kill"), ("keeper", "kill"), ("caller", "kill"))
_WARM = (
    *(("store", "kill"), ("caller", "interrupt")) * 2,
    *((target, "pause") for target in ("store", "template", "agent", "keeper", "caller")),
)


#: With the caller's, under `Hosts`.
NODES = 3


class OnNode(NamedTuple):
    node: int
    #: "command", "keeper" or "agent".
    process: str

    def __str__(self):
        return f"another node's {self.process}"


class Strike(NamedTuple):
    """A signal from outside, `delay` seconds after the caller reaches `moment`."""

    #: A rank's number, "store", "template", "agent", "keeper", "caller", or "holder" for the Ray
    #: actor that holds the agent.
    target: int | str | OnNode
    #: "kill", "segfault", "terminate", "interrupt", "stop", or "pause" for `seconds`.
    action: str
    moment: str
    delay: float
    seconds: float = 0.1


class Plan(NamedTuple):
    spec: GroupSpec
    faults: tuple[Fault, ...]
    failures: tuple[Strike, ...]
    blocking: bool
    #: Rank 0 starts a process in a session of its own.
    daemon: bool
    #: The caller aborts from another thread, this long after the group is ready.
    abort_after: float | None
    #: For `RayActors`.
    kill: bool = False

    def call_timeout(self, name):
        hangs = any(fault.kind == "hang" and fault.call == name for fault in self.faults)
        return SHORT if hangs else GENEROUS


def draw(seed, cold_share=0.04, launcher="local"):
    rng = random.Random(seed)
    size = rng.choice((2, 2, 3, 3, 4))
    faults, failures = [], []
    # One fault for each rank, so that the end of a pause does not undo a stop.
    for rank in rng.sample(range(size), rng.choice((0, 1, 1, 1, 2))):
        if rng.random() < 0.45:
            faults.append(_fault(rng, rank))
        else:
            actions = ("kill", "segfault", "terminate", "pause", "stop")
            failures.append(_strike(rng, rank, rng.choices(actions, (12, 3, 3, 3, 1))[0]))
    chance = rng.random()
    if chance < cold_share:
        failures.append(_strike(rng, *rng.choice((*COLD, *COLD, ("agent", "stop")))))
    elif chance > 0.99:
        failures.append(_strike(rng, "caller", "pause")._replace(seconds=1.5 * SHORT))
    elif chance > 0.8:
        failures.append(_strike(rng, *rng.choice(_WARM)))
    abort_after = rng.random() * 0.05 if rng.random() < 0.1 else None
    if failures and (faults or abort_after is not None) and rng.random() < 0.5:
        failures[-1] = failures[-1]._replace(moment="failed", delay=0)
    # A rank in the caller shares its process, so only its thread can be struck.
    doomed = {fault.rank for fault in faults if fault.kind in PROCESS_KINDS}
    driver = rng.randrange(size) if rng.random() < 0.15 else None
    spec = GroupSpec(
        size,
        device="cpu",
        driver_rank=None if driver in doomed else driver,
        tensor_parallel=2 if size == 4 else 1,
        pipeline_parallel=2 if size == 4 else 1,
        custom_all_reduce=rng.choice(("auto", "always", "off")),
        timeouts=_timeouts(rng, faults, failures),
    )
    flips = rng.random() < 0.5, rng.random() < 0.3 and spec.driver_rank != 0
    plan = Plan(spec, tuple(faults), tuple(failures), *flips, abort_after)
    if launcher == "hosts":
        return _on_hosts(rng, plan, cold_share)
    return plan if launcher == "local" else _on_ray(rng, plan, cold_share, launcher == "actors")


def _on_hosts(rng, plan, cold_share):
    target = OnNode(rng.randrange(1, NODES), rng.choice(("command", "command", "keeper", "agent")))
    if (chance := rng.random()) < 3 * cold_share:
        action = rng.choice(("kill", "terminate")) if target.process == "command" else "kill"
    elif chance > 0.9:
        action = "pause"
    else:
        return plan
    return plan._replace(failures=(*plan.failures, _strike(rng, target, action)))


def _on_ray(rng, plan, cold_share, in_actors):
    chance, failures = rng.random(), plan.failures
    if chance < cold_share:
        failures += (_strike(rng, "holder", "kill"),)
    elif chance > 0.85:  # The start is cancelled while Ray is at work on it.
        failures += (
            Strike("caller", "interrupt", "start", rng.random() * rng.choice((0.03, 0.2))),
        )
    # What an actor starts is its own.
    daemon = plan.daemon and not in_actors
    return plan._replace(failures=failures, daemon=daemon, kill=rng.random() < 0.15)


def _fault(rng, rank):
    weights = {"hang": 1, "stop": 1, "slow": 3}
    kind = rng.choices(KINDS, [weights.get(kind, 6) for kind in KINDS])[0]
    options = {"rank": rank, "seconds": rng.random() * 0.1, "exit_code": rng.choice((0, 0, 3))}
    if rng.random() < 0.4:
        return Fault(kind, call=rng.choice(CALLS), **options)
    # A cold launch needs more than a short deadline.
    phases = BUILT_IN_PHASES[1:] if kind == "hang" else BUILT_IN_PHASES
    return Fault(kind, phase=rng.choice((*phases, "close")), **options)


def _strike(rng, target, action):
    moment = rng.choice(MOMENTS)
    longest = rng.choice((0.03, 0.1, 1.5)) if moment == "start" else rng.choice((0.001, 0.01))
    return Strike(target, action, moment, rng.random() * longest)


def _timeouts(rng, faults, failures):
    hangs = {fault.phase for fault in faults if fault.kind == "hang"}
    stops = any(fault.kind == "stop" for fault in faults)
    stops |= any(strike.action == "stop" or strike.seconds > SHORT for strike in failures)
    return Timeouts(
        phase=GENEROUS,
        phases={"worker": GENEROUS, **dict.fromkeys(hangs & set(BUILT_IN_PHASES), SHORT)},
        drain=SHORT if "close" in hangs else GENEROUS,
        heartbeat=SHORT if stops else GENEROUS,
        grace=rng.choice((0, 0, 0.05)),
    )
