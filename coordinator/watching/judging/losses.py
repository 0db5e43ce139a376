"""Decides whether ranks that have ended are a failure of the job, and whose. It does no I/O.

A rank may end well before the others, and a user may cancel the job. Neither is worth a word.
And once a rank has failed, its launcher ends the rest, which must not be blamed for that.
"""

import enum
import signal
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...diagnosis import rules
from ...diagnosis.blame import Report, Stage
from ...diagnosis.evidence import AllEvidence, Exited, Failed, RankError, Verdict
from ...diagnosis.hangs.waits import Waits
from ...diagnosis.operations import Operation
from ..messages import JobMember
from .roster import Departure

STAGE = Stage("call", "in the job")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
#: A program that handles one of those exits as a shell would.
_STOP_STATUSES = (*(-each for each in _STOP_SIGNALS), *(128 + each for each in _STOP_SIGNALS))
#: A launcher's signal comes at least this long after the first victim's error.
_AT_ONCE = 0.05
#: How long to wait for the other ranks' fates: after a sure cause, and after anything less.
_SURE, _UNSURE = 0.25, 1.5


class _Fate(enum.Enum):
    #: It ended with nothing to show for a failure.
    LEFT = enum.auto()
    #: An exception of its own, or a crash.
    FAILED = enum.auto()
    #: A status other than 0, which all ranks of a healthy job may have.
    STATUS = enum.auto()
    #: It only lost a peer.
    VICTIM = enum.auto()
    #: Somebody asked it to stop; or killed it, for all that is known.
    STOPPED = enum.auto()
    KILLED = enum.auto()


class Loss(NamedTuple):
    """A failure that is worth a report."""

    facts: rules.FailureFacts
    #: The seconds after which nothing more is likely to be learnt.
    patience: float


def _lost_wait(evidence: AllEvidence, rank: int, gone: Collection[int]) -> Operation | None:
    """The rank's last wait, if that has raised in a group with one of the ranks that are `gone`."""
    log = evidence[rank].log if rank in evidence else None
    wait = log.failed if log else None
    used = log.communicator(wait) if log and wait else None
    if not (log and wait and used) or not any(r != rank and r in used.members for r in gone):
        return None
    # One that the backend has refused is no entry. One that has used up its limit was a poll.
    entry = next((each for each in log.recent if each.number == wait.number), None)
    return wait if entry and not 0 < wait.limit <= entry.completed - wait.issued else None


def _has_destroyed_its_world(evidence: AllEvidence, rank: int) -> bool:
    log = evidence[rank].log if rank in evidence else None
    return bool(log and log.communicators and log.communicators.keys() <= log.destroyed)


def _was_kept_waiting(evidence: AllEvidence, rank: int) -> bool:
    """Whether it waited on its GPU for an absent rank, as when NCCL's watchdog fires."""
    if rank not in evidence:
        return False
    wait = Waits({**evidence, rank: evidence[rank]._replace(state="S")}).of(rank)
    return bool(wait and wait.used and not wait.used.blocking and wait.need and wait.need.absent)


def _fate(member: JobMember, has_lost_a_peer: bool, evidence: AllEvidence) -> _Fate:
    error, status = member.error, member.status
    if error:
        if error.type == "KeyboardInterrupt":
            return _Fate.STOPPED
        return _Fate.VICTIM if error.lost_peer else _Fate.FAILED
    if status == -signal.SIGKILL and _has_destroyed_its_world(evidence, member.rank):
        return _Fate.LEFT  # As when a driver kills the workers that are done.
    if status in _STOP_STATUSES:
        return _Fate.STOPPED
    if status == -signal.SIGKILL or (status is None and not member.goodbye):
        return _Fate.KILLED
    if status == -signal.SIGABRT and (has_lost_a_peer or _was_kept_waiting(evidence, member.rank)):
        return _Fate.VICTIM
    if status is not None and status < 0:
        return _Fate.FAILED
    if has_lost_a_peer:
        return _Fate.VICTIM
    return _Fate.STATUS if status else _Fate.LEFT


def _as_victim(rank: int, error: RankError | None, wait: Operation | None) -> Failed:
    stand_in = RankError("RuntimeError", f"{wait.op if wait else 'a wait'} failed", "")
    return Failed(rank, None, error or stand_in._replace(lost_peer=True))


def _own_report(member: JobMember) -> Report:
    if member.error:
        return Failed(member.rank, None, member.error)
    return Exited(member.rank, member.status, notes=member.notes)


def _first_to_be_ended(
    departures: list[Departure], fates: Mapping[int, _Fate], lost: Collection[int]
) -> JobMember | None:
    """The rank that a signal from outside has taken from a job that was well until then."""
    first_victim: float | None = None
    for member, at in departures:
        fate = fates[member.rank]
        if fate in (_Fate.FAILED, _Fate.STATUS):
            return None
        if fate == _Fate.VICTIM or member.rank in lost:
            first_victim = at if first_victim is None else first_victim
        elif fate != _Fate.LEFT:
            return member if first_victim is None or at - first_victim < _AT_ONCE else None
    return None


def find_loss(
    departures: list[Departure],
    running: Collection[int],
    evidence: AllEvidence,
    hosts: Mapping[int, str],
    silent_host: Verdict | None = None,
) -> Loss | None:
    """`running` are the ranks that we see run. `silent_host` is about one that has just gone."""
    members = {member.rank: member for member, _ in departures}
    gone = {*members, *(silent_host.ranks if silent_host else ())}
    waits = ((rank, _lost_wait(evidence, rank, gone)) for rank in {*members, *running})
    lost = {rank: wait for rank, wait in waits if wait}
    fates = {rank: _fate(member, rank in lost, evidence) for rank, member in members.items()}
    ended_first = _first_to_be_ended(departures, fates, lost)

    reports: dict[int, Report] = {}
    for rank, member in members.items():
        if fates[rank] in (_Fate.FAILED, _Fate.STATUS) or member is ended_first:
            reports[rank] = _own_report(member)
        elif fates[rank] == _Fate.VICTIM:
            reports[rank] = _as_victim(rank, member.error, lost.get(rank))
    reports |= {rank: _as_victim(rank, None, lost[rank]) for rank in lost if rank not in reports}

    has_failed = _Fate.FAILED in fates.values()
    has_victims = _Fate.VICTIM in fates.values() or not lost.keys() <= members.keys()
    if not (has_failed or has_victims or _has_ended_the_job(members, fates, reports, running)):
        return None
    left = [rank for rank, fate in fates.items() if fate == _Fate.LEFT]
    facts = rules.FailureFacts(
        STAGE,
        hosts,
        reports,
        dict.fromkeys(reports, STAGE),
        evidence,
        idle=[rank for rank, member in members.items() if member.final],
        unheard=[rank for rank in running if rank not in reports],
        left=left,
        left_earlier=left,
        silent_host=silent_host,
    )
    return Loss(facts, _SURE if has_failed else _UNSURE)


def _has_ended_the_job(
    members: Mapping[int, JobMember],
    fates: Mapping[int, _Fate],
    reports: Mapping[int, Report],
    running: Collection[int],
) -> bool:
    """Whether one rank's end has had the launcher stop the rest, before any missed that rank."""
    first = next((each for each in reports.values() if isinstance(each, Exited)), None)
    if first is None or fates[first.rank] == _Fate.STOPPED:
        return False
    if first.status == -signal.SIGKILL and running:
        return True
    return first.status is not None and any(
        fates[rank] in (_Fate.STOPPED, _Fate.KILLED) and member.status not in (first.status, None)
        for rank, member in members.items()
    )
