"""What really happened in a run, against which the coordinator's word is checked."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ...diagnosis.evidence import Verdict
from ...model.errors import FailureKind as Kind
from ...protocol.commands import Finish

NEVER_HANGS = "It never hangs"
NAMES_THE_CAUSE = "It names the cause"
LEAVES_NOTHING = "It leaves nothing behind"
SPARES_THE_HEALTHY = "It never kills a healthy group"
LOSES_NO_WORK = "It loses no work"
KEEPS_ORDER = "It keeps ranks in step"


class Violation(AssertionError):
    """A promise was not kept."""

    def __init__(self, promise: str, how: str) -> None:
        super().__init__(f"{promise}: {how}")
        self.promise = promise


class Expectation(NamedTuple):
    """A reason for the group to fail, and what a right report of it says."""

    what: str
    kinds: tuple[Kind, ...]
    ranks: frozenset[int]
    #: The phases that the report may give; empty for any.
    phases: tuple[str, ...] = ()
    #: A clean close would be wrong.
    fatal: bool = True
    #: The evidence may name nobody.
    anonymous: bool = False


class Oracle:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.expected: list[Expectation] = []
        #: Peer messages and holds that are not finished.
        self.unfinished = 0
        #: How many ranks have ended each step.
        self.ended: Counter[int] = Counter()
        #: Ranks that a signal stops for a moment. A report may name them beside its culprit.
        self.paused: set[int] = set()
        #: The ranks that have skipped a collective, and those that are in one.
        self.skippers: set[int] = set()
        self.waiters: set[int] = set()
        self.cause: Verdict | None = None

    def expect(
        self, what: str, kinds: tuple[Kind, ...], ranks: Collection[int], **more: object
    ) -> None:
        self.expected.append(Expectation(what, kinds, frozenset(ranks), **more))  # type: ignore[arg-type]

    def check_barrier(self, rank: int, name: str, previous: int | None) -> None:
        if previous is not None and self.ended[previous] < self._world_size:
            how = f"rank {rank} began {name} before all had ended the last phase"
            raise Violation(KEEPS_ORDER, how)

    def check_quiet(self, when: str) -> None:
        if self.unfinished:
            raise Violation(LOSES_NO_WORK, f"{self.unfinished} messages were unfinished {when}")

    def check_cause(self, cause: Verdict) -> None:
        if self.cause is not None:
            raise Violation(NAMES_THE_CAUSE, f"a second cause was given: {cause.summary}")
        self.cause = cause
        if not self.expected:
            raise Violation(SPARES_THE_HEALTHY, f"nothing was wrong, but: {cause.summary}")
        outnumbered = 0 < len(self.waiters) < len(self.skippers)
        if outnumbered and cause.kind == Kind.DEADLOCK and set(cause.ranks) == self.waiters:
            return  # No evidence tells this from an extra collective of the few.
        fitting = [each for each in self.expected if _fits(each, cause)]
        guilty = self.paused.union(*(each.ranks for each in self.expected))
        # One fault can move another's effects to a later phase.
        phases = self.expected[0].phases if len(self.expected) == 1 else ()
        if not fitting or not guilty >= set(cause.ranks) or (phases and cause.phase not in phases):
            facts = "; ".join(each.what for each in self.expected)
            said = f"{cause.kind}, ranks {cause.ranks}, phase {cause.phase}: {cause.summary}"
            raise Violation(NAMES_THE_CAUSE, f"the truth is [{facts}], and the report [{said}]")

    def check_end(self, finish: Finish, alive: dict[int, int], lost: Collection[int]) -> None:
        """`alive` has the host of each living pid; `lost` the hosts that failed or were cut off."""
        if self.cause is None and (missed := [each.what for each in self.expected if each.fatal]):
            raise Violation(NAMES_THE_CAUSE, f"it closed cleanly after: {missed[0]}")
        if abandoned := set(finish.broken) - set(lost):
            raise Violation(LEAVES_NOTHING, f"it gave up on the healthy hosts {sorted(abandoned)}")
        left = {pid for pid, host in alive.items() if host not in finish.broken}
        if left := left - set(finish.survivors):
            raise Violation(LEAVES_NOTHING, f"pids {sorted(left)} are alive and not reported")


def _fits(each: Expectation, cause: Verdict) -> bool:
    named = bool(each.ranks.intersection(cause.ranks))
    return cause.kind in each.kinds and (named or (each.anonymous and not cause.ranks))
