"""Ends a group early when its ranks can never go on.

A false alarm is worse than a miss, which the deadline still catches. So a rank counts as blocked
only after it has stood still through several probes: same step, same stack, no communication begun
or ended. That also makes probes of different hosts, taken moments apart, one consistent picture.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...model.errors import FailureKind
from ...model.text import group_ranks, minority
from .. import stacks
from ..evidence import AllEvidence, Evidence, Verdict
from . import waits
from .mismatch import find_mismatch
from .waits import Needs
from .wording import contrast, describe, describe_handling, describe_needs, doing

#: How long ranks stand still before a proof is believed. A judgement takes the whole grace period.
_SETTLE = 1.0
#: More than this between two probes is a transfer under way, not chatter.
_QUIET_BYTES = 32 << 10
#: A thread in `backward` may be computing. It is waiting if its process uses less of a core.
_IDLE_CPU = 0.05
_SKIPPED = (
    "A rank skipped an operation that the others entered, or returned early. If it is meant to "
    "join in a later call, raise Timeouts.deadlock; math.inf turns this check off."
)
_CYCLE = "Ranks that share several groups must enter their operations in the same order."


class _Sample(NamedTuple):
    position: object
    since: float
    at: float
    seen: Evidence


def _position(seen: Evidence, step: int | None) -> object:
    """What must not change. None for a rank that is not where the coordinator believes."""
    view = seen.view
    if view is None or (step is not None and view.step != step):
        return None
    stack = [frame[:3] for frame in view.stack] if step is not None else None
    # Our own all-reduce polls, so its innermost frames move while it waits.
    if stack and stacks.waits_in(seen):
        stack = [frame[:3] for frame in stacks.visible(view.stack)]
    return step, stack, stacks.waits_in(seen), view.activity, view.background


def _made_progress(before: _Sample, seen: Evidence, now: float) -> bool:
    if not (before.seen.view and seen.view):
        return True
    if abs(seen.view.traffic - before.seen.view.traffic) > _QUIET_BYTES:
        return True
    used = seen.cpu_seconds - before.seen.cpu_seconds
    return stacks.waits_in(seen) in stacks.MAY_COMPUTE and used > _IDLE_CPU * (now - before.at)


def cycle_verdict(evidence: AllEvidence, needs: Needs, stuck: Collection[int]) -> Verdict:
    """Blames the smaller side of the cycle; on a tie the whole cycle, unless that is everyone."""
    core = waits.cycle_members(needs, stuck)
    subsets = group_ranks({rank: evidence[rank] for rank in core}, doing)
    whole = group_ranks({rank: evidence[rank] for rank in stuck}, doing)
    culprits = minority(subsets.values()) if len(subsets) < len(core) else ()
    if not culprits and len(core) < len(evidence):
        culprits = tuple(sorted(core))
    summary = f"ranks wait for each other: {describe(evidence, stuck if len(whole) < 4 else core)}"
    details = describe_needs(evidence, {rank: needs[rank] for rank in core})
    details += describe_handling(evidence, core)
    return Verdict(FailureKind.DEADLOCK, culprits, summary, tuple(details), (_CYCLE,))


class DeadlockDetector:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._samples: dict[int, _Sample] = {}

    def observe(
        self,
        now: float,
        evidence: AllEvidence,
        running: Mapping[int, int | None],
        members: Mapping[int, Collection[int]],
        left: Collection[int],
    ) -> Verdict | None:
        """Takes one probe of every rank.

        `running` has each rank's current step, `members` the ranks of each such step, and `left`
        the ranks of a script that have exited.
        """
        if math.isinf(self._grace):
            return None
        self._track(now, evidence, running)
        settled = self._still_for(min(_SETTLE, self._grace), now)
        if not any(running.get(rank) is not None for rank in settled):
            return None
        patient = self.standing(now)
        mismatch = find_mismatch(evidence, settled)
        # Ranks yet to come may show which side is the odd one, so wait a little for them.
        if mismatch and (mismatch.ranks or find_mismatch(evidence, patient)):
            return mismatch
        if mismatch:
            return None
        needs = {
            rank: found
            for rank, found in waits.needs(evidence).items()
            if running.get(rank) is not None
            and rank
            in (settled if stacks.waits_in(evidence[rank]) in stacks.COLLECTIVES else patient)
        }
        helpers = {r for r, seen in evidence.items() if not seen.view or seen.view.background}
        flying = waits.in_flight(evidence)
        if stuck := waits.deadlocked(needs, (), helpers, flying):
            return cycle_verdict(evidence, needs, stuck)
        finished = {rank for rank in patient - helpers if running.get(rank) is None} | set(left)
        for step, ranks in members.items():
            # A rank outside the step may be given its part by a call that is yet to be made.
            waiting = {r: found for r, found in needs.items() if r in patient}
            absent = finished.intersection(ranks)
            stuck = waits.deadlocked(waiting, absent, helpers, flying)
            in_step = {rank: waiting[rank] for rank in stuck if running[rank] == step}
            if blamed := absent & waits.awaited(in_step, stuck):
                return _abandoned(evidence, {rank: waiting[rank] for rank in stuck}, blamed)
        return None

    def standing(self, now: float) -> set[int]:
        """The ranks that have stood still for the whole grace period."""
        return self._still_for(self._grace, now)

    def _track(self, now: float, evidence: AllEvidence, running: Mapping[int, int | None]) -> None:
        earlier, self._samples = self._samples, {}
        for rank, seen in evidence.items():
            if (at := _position(seen, running.get(rank))) is not None:
                before = earlier.get(rank)
                same = before and before.position == at and not _made_progress(before, seen, now)
                since = before.since if before and same else now
                self._samples[rank] = _Sample(at, since, now, seen)

    def _still_for(self, seconds: float, now: float) -> set[int]:
        return {
            rank
            for rank, (_, since, _, seen) in self._samples.items()
            if now - since >= seconds and seen.view and seen.view.recorded
        }


def _abandoned(evidence: AllEvidence, needs: Needs, blamed: set[int]) -> Verdict:
    summary = contrast(evidence, blamed, needs.keys())
    details = tuple(describe_needs(evidence, needs))
    return Verdict(FailureKind.DEADLOCK, tuple(sorted(blamed)), summary, details, (_SKIPPED,))
