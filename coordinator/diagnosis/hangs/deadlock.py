"""Ends a group early when its ranks can never go on.

A false alarm is worse than a miss, which the deadline still catches. So a rank counts as blocked
only after it has stood still through several looks: same step, same wait, no operation begun or
ended. That also makes looks at different hosts, taken moments apart, one consistent picture.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...model.errors import FailureKind
from ...model.text import group_ranks, name_ranks
from ..evidence import Evidence, Verdict
from ..operations import RECV, SEND
from .culprits import Culprits, blame
from .mismatch import find_collision, find_mismatch
from .needs import is_definite
from .proof import may_act, never_end, uses_messages
from .waits import Waits
from .wording import (
    contrast,
    describe,
    describe_handling,
    describe_harmless_threads,
    describe_needs,
    doing,
)

#: How long ranks stand still before a proof is believed. A judgement takes the whole grace period.
_SETTLE = 1.0
#: More than this between two looks is a transfer under way, not chatter.
_QUIET_BYTES = 32 << 10
#: For so many grace periods a proven deadlock waits for ranks that may show who is to blame.
_PATIENCE = 3
#: The end of a hint, which does not apply to a script.
LATER_CALL = (
    " If a later call completes it, raise Timeouts.deadlock; math.inf turns this check off."
)
_SKIPPED = "A rank skipped an operation that the others entered, or returned early." + LATER_CALL
_EXTRA = "A rank entered an operation that the others never did." + LATER_CALL
_CYCLE = "Ranks that share several groups must enter their operations in the same order."
_TRANSFERS = (
    "A send ends only when the other rank receives on the same group, with the same tag. Ranks "
    "that exchange tensors must begin both transfers before they wait for either."
)
_KEY = "If a process outside the group sets this key, give the wait a timeout of its own."


class _Sample(NamedTuple):
    position: object
    since: float
    traffic: int


def _position(seen: Evidence, step: int | None) -> object:
    """What must not change. None for a rank that is not where the coordinator believes."""
    view, log = seen.view, seen.log
    if log is None or seen.is_halted or seen.is_gone:
        return None
    if view is None:  # It holds the GIL, perhaps to spin in a kernel.
        return (step, log.issued, log.completions, log.waits) if log.waits else None
    if step is not None and view.work != step:
        return None
    # A wait that polls moves, but the log says where it is.
    where = log.waits or (view.stack if step is not None else None)
    return step, log.issued, log.completions, where, view.background


def _with_company(waits: Waits, stuck: set[int]) -> tuple[Waits, set[int]]:
    """Ranks that have only just come to a hopeless wait, or are stopped in it, are on its side."""
    if stopped := {rank for rank, seen in waits.evidence.items() if seen.is_halted}:
        waits = Waits(waits.evidence, failed=stopped)
    hopeless = {wait.need for wait in map(waits.of, stuck) if wait} - {None, waits.matcher.store}
    return waits, stuck | {rank for rank, wait in waits.blocked.items() if wait.need in hopeless}


def held_up(waits: Waits) -> set[int]:
    """The ranks that wait, with no limit, for one that has not come or came with something else."""
    waiting = {rank: wait for rank in (*waits.blocked, *waits.bound) if (wait := waits.of(rank))}
    mismatch = find_mismatch(waits, waiting)
    at_odds = mismatch.waiting if mismatch and mismatch.fatal else ()
    return {
        rank
        for rank, wait in waiting.items()
        if not wait.operation.limit and (rank in at_odds or (wait.need and wait.need.awaited))
    }


def deadlock_verdict(
    waits: Waits, stuck: Collection[int], finished: Collection[int], found: Culprits
) -> Verdict:
    ended = found.core.intersection(finished)
    details = describe_needs(waits, found.core) + describe_handling(waits.evidence, found.core)
    ranks = found.ranks if len(found.ranks) < len(waits.evidence) else ()
    if not ended:
        few = len(group_ranks({rank: rank for rank in stuck}, lambda r: doing(waits, r))) < 4
        summary = f"ranks wait for each other: {describe(waits, stuck if few else found.core)}"
        ops = {wait.operation.op for wait in map(waits.of, found.core) if wait}
        hint = _TRANSFERS if ops <= {SEND, RECV} else _CYCLE
    elif ended.issuperset(found.ranks):
        summary, hint = contrast(waits, found.ranks, stuck), _SKIPPED
    else:
        summary, hint = contrast(waits, found.ranks, found.core.difference(found.ranks)), _EXTRA
    details += describe_harmless_threads(waits.evidence, found.core)
    if found.tie:
        details.append(f"it is a tie: among {name_ranks(found.core)} no side is the smaller")
    on_store = any(w.need is waits.matcher.store for w in map(waits.of, found.core) if w)
    hints = (hint, _KEY) if on_store else (hint,)
    return Verdict(FailureKind.DEADLOCK, ranks, summary, tuple(details), hints)


class DeadlockDetector:
    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._samples: dict[int, _Sample] = {}

    def observe(
        self,
        now: float,
        waits: Waits,
        running: Mapping[int, int | None],
        members: Mapping[int, Collection[int]],
        left: Collection[int],
    ) -> Verdict | None:
        """Takes one look at every rank.

        `running` has each rank's current step, and leaves out those whose step has just changed.
        `members` has the ranks of each such step that the caller waits for, and `left` those of a
        script that have exited.
        """
        if math.isinf(self._grace):
            return None
        self._track(now, waits, running)
        if not (settled := {rank for rank in self.settled(now) if running[rank] is not None}):
            return None
        patient = self.standing(now)
        tired = self._still_for(_PATIENCE * self._grace, now)
        if mismatch := find_mismatch(waits, settled):
            ready = not mismatch.provisional or (mismatch.fatal and mismatch.waiting <= tired)
            if ready or mismatch.fatal:
                return mismatch.verdict if ready else None
        standing = {
            rank
            for rank in settled
            if rank in patient
            or ((wait := waits.of(rank)) and wait.need and is_definite(wait.need, wait.used))
        }
        helpers = {rank for rank in waits.evidence if may_act(waits, rank)}.difference(left)
        at_work = {rank for rank in waits.evidence if running.get(rank, 0) is not None} | helpers
        if stuck := never_end(waits, standing, (), helpers):
            return self._judge(waits, stuck, (), tired, at_work)
        standing &= patient
        finished = {rank for rank in patient - helpers if running[rank] is None}.union(left)
        for step, ranks in members.items():
            # A rank outside the step may be given its part by a call that is yet to be made.
            if standing and (absent := finished.intersection(ranks)):
                stuck = never_end(waits, standing, absent, helpers)
                if absent & waits.awaited(rank for rank in stuck if running[rank] == step):
                    return self._judge(waits, stuck, absent, tired, at_work)
        return find_collision(waits, standing)

    def settled(self, now: float) -> set[int]:
        """The ranks that have stood still for long enough to believe a proof about them."""
        return self._still_for(min(_SETTLE, self._grace), now)

    def standing(self, now: float) -> set[int]:
        """The ranks that have stood still for the whole grace period."""
        return self._still_for(self._grace, now)

    def _judge(
        self,
        waits: Waits,
        stuck: set[int],
        finished: Collection[int],
        tired: set[int],
        at_work: set[int],
    ) -> Verdict | None:
        waits, stuck = _with_company(waits, stuck)
        if at_work - stuck and uses_messages(waits):
            return None  # A rank that is at work may send one, whose handler does the missing part.
        found = blame(waits, stuck, finished)
        if found.provisional and tired.isdisjoint(found.core & stuck):
            return None
        collision = find_collision(waits, found.core, hopeless=True)
        return collision or deadlock_verdict(waits, stuck, finished, found)

    def _track(self, now: float, waits: Waits, running: Mapping[int, int | None]) -> None:
        earlier, self._samples = self._samples, {}
        for rank, seen in waits.evidence.items():
            if rank in running and (at := _position(seen, running[rank])) is not None:
                before, traffic = earlier.get(rank), seen.view.traffic if seen.view else 0
                quiet = before and abs(traffic - before.traffic) <= _QUIET_BYTES
                since = before.since if before and quiet and before.position == at else now
                self._samples[rank] = _Sample(at, since, traffic)

    def _still_for(self, seconds: float, now: float) -> set[int]:
        return {rank for rank, sample in self._samples.items() if now - sample.since >= seconds}
