"""Holds a run's outcome against what was really done to it."""

from typing import NamedTuple

from coordinator.launchers.hosts.lease import share_ranks
from tests.chaos.plan import NODES, OnNode

#: What a launcher that is held open keeps between groups.
WARM = {"coord-keeper", "coord-agent", "coord-template"}
_KINDS = {"raise": "exception", "hang": "timeout", "stop": "timeout"}
#: Beyond those that the caller had before its first group.
_MAX_DESCRIPTORS = 4


class Harm(NamedTuple):
    kinds: tuple[str, ...]
    #: Empty where no rank is to blame.
    ranks: frozenset[int] = frozenset()
    #: A clean close would be wrong.
    fatal: bool = False
    phase: str | None = None


def _harms(plan, landed, moments, outcome):
    everyone = frozenset(range(plan.spec.world_size))
    if outcome["aborted"]:
        yield Harm(("aborted",))
    for fault, fired in zip(plan.faults, outcome["fired"], strict=True):
        if fired and fault.kind != "slow":
            kind = _KINDS.get(fault.kind, "exit")
            yield Harm((kind,), frozenset({fault.rank}), True, fault.phase or "call")
    for strike, at in landed:
        # Other signals take a moment to kill, and the agent alone is needed to the very end.
        fatal = strike.action in ("kill", "stop") and at < moments.get("close", 0)
        if strike.action == "pause":
            continue
        if isinstance(strike.target, int):
            yield Harm((_KINDS.get(strike.action, "exit"),), frozenset({strike.target}), fatal)
        elif isinstance(strike.target, OnNode):
            if ranks := share_ranks(plan.spec, [None] * (NODES - 1))[strike.target.node]:
                # A node that is struck while it is started again may rejoin in time.
                is_needed = strike.target.process == "agent" and "device" in moments
                yield Harm(
                    ("unreachable",),
                    frozenset(ranks),
                    fatal and is_needed and at > moments["device"],
                )
                yield from [Harm(("exit",))] * (strike.target.process == "keeper")
        elif strike.target in ("agent", "keeper", "holder"):
            yield Harm(("unreachable",), everyone, fatal and strike.target == "agent")
        if strike.target in ("keeper", "holder", "template", "store"):
            yield Harm(("exit",))


def _blame(error, harms, paused):
    ranks = set(error["ranks"])
    if not harms:
        return "false abort"
    named = [h for h in harms if error["kind"] in h.kinds and (h.ranks & ranks or h.ranks == ranks)]
    if not named or ranks - paused.union(*(harm.ranks for harm in harms)):
        return "wrong culprit"
    if len(harms) == 1 and harms[0].phase not in (None, error["phase"]):
        return "wrong phase"
    return "left survivors" if error["survivors"] else None


def complaints(plan, landed, moments, outcome):
    """`landed` has each strike that found its target, and when."""
    harms = list(_harms(plan, landed, moments, outcome))
    match outcome["ending"]:
        case "failed":
            paused = {strike.target for strike, _ in landed if strike.action == "pause"}
            if wrong := _blame(outcome["error"], harms, paused):
                yield f"{wrong}: {outcome['error']['text']}"
        case "closed":
            if any(harm.fatal for harm in harms):
                yield "missed a fault: the group closed cleanly"
            elif outcome["work"] != 5 * plan.spec.world_size:
                yield f"lost work: {outcome['work']} of {5 * plan.spec.world_size} pieces were done"
        case "interrupted":
            if not any(strike.action == "interrupt" for strike, _ in landed):
                yield "false abort: nobody interrupted the caller"
        case _:
            yield f"unexpected error: {outcome['text']}"
    # After a strike at its very end, the launcher's own processes may still be on their way out.
    if left := [name for name in outcome["family"] if name not in WARM]:
        yield f"left behind when the caller was told: {left}"
    if outcome["in_ray"]:
        yield f"left behind in Ray: {outcome['in_ray']}"
    if outcome["threads"] or outcome["descriptors"] > _MAX_DESCRIPTORS:
        yield f"left behind: threads {outcome['threads']}, {outcome['descriptors']} descriptors"
