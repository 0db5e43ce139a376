"""What a rank and its observer say to each other, and what observers say among themselves."""

import enum
from typing import NamedTuple

from ..diagnosis.evidence import Evidence, RankError
from ..diagnosis.questions import Inspect, Inspected
from .settings import WatchSettings

#: The most ranks of a job that is watched.
LARGEST_JOB = 1 << 16


class StoreAddress(NamedTuple):
    """Where the job's ranks meet: at a host and port, in a file, or in a way we can't follow."""

    host: str = ""
    port: int = 0
    path: str = ""


class Arrival(NamedTuple):
    """A rank's first message. Its log, its pidfd and its stderr come just before it."""

    rank: int
    size: int
    store: StoreAddress
    settings: WatchSettings
    #: It is the first time that this process begins a default group.
    is_first: bool
    #: How many default groups of this size it has begun before.
    turn: int


class Admitted(NamedTuple):
    """The observer's answer, which it sends again whenever it changes."""

    #: This is the rank that tells the user if the observer dies.
    speaks: bool


class TurnedAway(NamedTuple):
    """The rank belongs to another job than this observer's after all, and should look again."""


class Goodbye(NamedTuple):
    """The rank's Python is ending, by this exception if there is one."""

    error: RankError | None


class MovedOn(NamedTuple):
    """The rank's process has begun another default group, which is watched as another job."""


class Remark(NamedTuple):
    """A notice from a probe. The user hears of each topic once."""

    message: str
    topic: str


class Presence(enum.IntEnum):
    RUNNING = 0
    #: Its process has exited.
    ENDED = 1
    #: It may well be running, but we no longer see it.
    UNSEEN = 2
    #: Its log is final, and its process goes on in another default group.
    MOVED_ON = 3


class JobMember(NamedTuple):
    """A process that has joined the job, as its observer last described it."""

    #: A random name for that observer, and its number for this arrival.
    observer: str
    serial: int
    host: str
    pid: int
    rank: int
    size: int
    #: As in `Arrival`.
    is_first: bool = True
    turn: int = 0
    presence: Presence = Presence.RUNNING
    goodbye: Goodbye | None = None
    #: Negative for a signal. None where the kernel tells only the parent.
    status: int | None = None
    notes: tuple[str, ...] = ()
    #: Taken when it ended.
    final: Evidence | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.observer, self.serial

    @property
    def error(self) -> RankError | None:
        return self.goodbye.error if self.goodbye else None


class Contact(NamedTuple):
    """How to reach an observer. The token keeps stray connections out, and is no secret."""

    address: str
    port: int
    token: str


class ObserverHello(NamedTuple):
    """An observer's first message to the judge."""

    observer: str
    contact: Contact
    wants_report: bool
    #: That of the last judge it has followed, or else its own.
    group: str


class JobState(NamedTuple):
    """What the judge tells every observer, so that another can take its place."""

    group: str
    #: The one that judges next.
    successor: Contact | None = None
    #: The `size` and `turn` of its ranks, once all have been running at once. Whoever comes from
    #: then on belongs to another job.
    complete_as: tuple[int, int] | None = None
    #: The user has been told of a failure, and the job has not gone on since.
    is_reported: bool = False


class SaveReport(NamedTuple):
    json: bytes


class EndJob(NamedTuple):
    """Only an observer whose own user has asked for `kill` heeds it."""

    #: The ranks that are proven to wait for ever.
    stuck: tuple[int, ...]


class Dismissed(NamedTuple):
    """The judge has no more questions about this host's ranks, which have all ended."""


class LiveQuery(NamedTuple):
    """Passes a query of `ps` or `inspect` on to the judge."""

    id: int
    form: str


class LiveAnswer(NamedTuple):
    id: int
    json: bytes


#: All that travels between hosts. A message's index here is its tag on the wire.
BETWEEN_HOSTS = (
    *(ObserverHello, JobState, JobMember, Remark, Inspect, Inspected),
    *(SaveReport, EndJob, LiveQuery, LiveAnswer, Dismissed),
)
