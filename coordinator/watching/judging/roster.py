"""Which process is which rank of the job, and what has become of it. It does no I/O."""

from collections import Counter
from typing import NamedTuple

from ...diagnosis.evidence import Evidence, Verdict
from ...model.errors import FailureKind
from ...model.text import group_ranks, minority, name_ranks
from ..messages import LARGEST_JOB, JobMember, Presence

_NUMBERING = (
    "Each process must give init_process_group a rank of its own, from 0 to world_size - 1, and "
    "all the same world_size. LOCAL_RANK repeats on each host."
)


class Departure(NamedTuple):
    """A rank that has raised or ended, and when the judge first heard of that."""

    member: JobMember
    at: float


class RankRoster:
    def __init__(self, complete_as: tuple[int, int] | None = None) -> None:
        #: By rank: the process that has that number.
        self.holders: dict[int, JobMember] = {}
        #: By key: running processes whose number is taken, or is not one of the job's.
        self.strays: dict[object, JobMember] = {}
        self._departed_at: dict[int, float] = {}
        #: By rank: when it went out of sight.
        self.unseen_at: dict[int, float] = {}
        self._sizes: Counter[int] = Counter()
        #: As in `JobState`. Until it is set, a new process may take an ended rank's place.
        self.complete_as = complete_as
        self.last_arrival = 0.0
        #: How often a new process has taken an ended one's number, as after a restart.
        self.replacements = 0

    @property
    def is_complete(self) -> bool:
        return self.complete_as is not None

    @property
    def size(self) -> int:
        """The one that most ranks have given."""
        return max(self._sizes, key=lambda size: (self._sizes[size], size), default=0)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.holders]

    @property
    def expects_more(self) -> bool:
        return not self.is_complete and bool(self.missing)

    @property
    def has_all_ended(self) -> bool:
        return not (self.missing or self.having(Presence.RUNNING))

    @property
    def agrees_on_its_size(self) -> bool:
        return len(self._sizes) <= 1

    @property
    def departures(self) -> list[Departure]:
        """The earliest first."""
        return [Departure(self.holders[rank], at) for rank, at in self._departed_at.items()]

    @property
    def hosts(self) -> dict[int, str]:
        return {rank: member.host for rank, member in self.holders.items()}

    @property
    def final_evidence(self) -> dict[int, Evidence]:
        return {rank: member.final for rank, member in self.holders.items() if member.final}

    @property
    def gone_for_good(self) -> set[int]:
        """The ranks that can never do their part. Before all came, one may be an old attempt's."""
        return self.having(Presence.ENDED) if self.is_complete else set()

    def having(self, presence: Presence) -> set[int]:
        return {rank for rank, member in self.holders.items() if member.presence == presence}

    def update(self, now: float, member: JobMember) -> None:
        holder = self.holders.get(member.rank)
        is_valid = 0 <= member.rank < member.size <= LARGEST_JOB
        is_valid &= self.complete_as in (None, (member.size, member.turn))
        is_running = member.presence == Presence.RUNNING
        if is_valid and holder and holder.key == member.key:
            self._hold(now, member)
        elif is_valid and (holder is None or (is_running and self._is_vacant(holder))):
            self._take(now, member)
        elif is_running:
            self.strays[member.key] = member
            self.last_arrival = now
        else:
            self.strays.pop(member.key, None)

    def lose(self, now: float, observer: str) -> None:
        """That observer has gone, and its ranks may or may not have."""
        for member in [*self.holders.values(), *self.strays.values()]:
            if member.observer == observer and member.presence == Presence.RUNNING:
                self.update(now, member._replace(presence=Presence.UNSEEN))

    def misnumbering(self) -> Verdict | None:
        """If a number has been given twice, or the ranks do not agree on the job's size."""
        # One that had ended before the last came may be of an earlier attempt, with another size.
        earlier = {rank for rank, at in self._departed_at.items() if at < self.last_arrival}
        members = {rank: each for rank, each in self.holders.items() if rank not in earlier}
        if not all(each.is_first for each in (*members.values(), *self.strays.values())):
            return None  # Some may be in a group that the others leave out, and meet them later.
        sides = group_ranks(members, lambda member: member.size)
        if len(sides) > 1:
            given = (f"{name_ranks(side)} gave world_size={size}" for size, side in sides.items())
            culprits, summary = minority(sides.values()), ", ".join(given)
        elif strays := list(self.strays.values()):
            culprits, summary = tuple(sorted({s.rank for s in strays})), self._claims(strays[0])
        else:
            return None
        return Verdict(FailureKind.MISMATCH, culprits, summary, hints=(_NUMBERING,))

    def _claims(self, stray: JobMember) -> str:
        holder, missing = self.holders.get(stray.rank), self.missing
        who = " and ".join(f"pid {each.pid} on {each.host}" for each in (holder, stray) if each)
        what = "was taken twice" if holder else f"is not in a job of {stray.size} ranks"
        nobody = f"; nobody has joined as {name_ranks(missing)}" if missing else ""
        return f"rank {stray.rank} {what}, by {who}{nobody}"

    def _is_vacant(self, holder: JobMember) -> bool:
        return not self.is_complete and holder.presence != Presence.RUNNING

    def _take(self, now: float, member: JobMember) -> None:
        if earlier := self.holders.get(member.rank):
            self.replacements += 1
            self._sizes -= Counter([earlier.size])
            self._departed_at.pop(member.rank, None)
        self.strays.pop(member.key, None)
        self._sizes[member.size] += 1
        self.last_arrival = now
        self._hold(now, member)
        if len(self.holders) == member.size and not self.is_complete:
            # While groups follow each other quickly, some ranks may be in the next one already.
            states = {(each.presence, each.size, each.turn) for each in self.holders.values()}
            if states == {(Presence.RUNNING, member.size, member.turn)}:
                self.complete_as = member.size, member.turn

    def _hold(self, now: float, member: JobMember) -> None:
        self.holders[member.rank] = member
        if member.presence == Presence.UNSEEN:
            self.unseen_at.setdefault(member.rank, now)
        else:
            self.unseen_at.pop(member.rank, None)
        if member.final or member.error:
            self._departed_at.setdefault(member.rank, now)
        if self._is_vacant(member):  # The next attempt's rank may have come before this one ended.
            heirs = (each for each in self.strays.values() if each.rank == member.rank)
            if heir := next(heirs, None):
                self.update(now, heir)
