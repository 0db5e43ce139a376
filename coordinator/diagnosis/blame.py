"""Weighs what the ranks have reported, and words a verdict on it. Pure functions."""

import enum
import itertools
import re
import signal
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..model.errors import FailureKind
from ..model.text import describe_exit, name_ranks, shorten
from .evidence import AllEvidence, Exited, Failed, HostFailed, RankError, Verdict
from .hangs.parting import describe_parting
from .hangs.post_mortem import last_operation
from .hints import hints_for
from .report.text import describe_stacks
from .stacks import OUR_FILE, is_ours, is_users

Report = Failed | Exited
#: The name of each rank's host, once it has one.
HostNames = Mapping[int, str]
#: torch aborts a rank that has waited too long in NCCL: in ProcessGroupNCCL's words, and nccl2's.
_WATCHDOG = re.compile(
    r"Watchdog caught collective operation timeout|Aborting process on rank \d+ due to timeout"
)
#: Only as gloo and NCCL themselves say it: a program may log a lost connection of its own.
_VICTIM_ABORT = re.compile(
    r"gloo::IoException|gloo/transport/.*Connection (closed|reset) by peer|ncclRemoteError"
    f"|remote process exited or there was a network error|{_WATCHDOG.pattern}"
)
_NOISE = re.compile(f'Extension modules|  File "(<string>", .*<module>|.*{OUR_FILE})')
_TIMED_OUT = re.compile(r"(?i)timed? ?out|monitoredBarrier in \d+ ms")
_FATAL_HEADER = "Fatal Python error"


class Weight(enum.IntEnum):
    """How surely a report is a cause."""

    #: It only lost a peer.
    VICTIM = 0
    #: gloo and NCCL abort ranks that are innocent.
    ABORT = 1
    #: Error handlers exit with a status after losing a peer.
    STATUS = 2
    CAUSE = 3


class Stage(NamedTuple):
    """Where the group was."""

    phase: str
    #: The same in a sentence: "in phase 'warmup'".
    where: str


def weigh(report: Report) -> Weight:
    if isinstance(report, Failed):
        return Weight.VICTIM if report.error.lost_peer else Weight.CAUSE
    if report.status == -signal.SIGABRT:
        lost_peer = any(map(_VICTIM_ABORT.search, report.output))
        return Weight.VICTIM if lost_peer else Weight.ABORT
    return Weight.STATUS if report.status is not None and report.status > 0 else Weight.CAUSE


def strongest(reports: Mapping[int, Report]) -> Report:
    """The report that is most surely a cause. `reports` is in order of arrival.

    Among equals the first to arrive wins, unless it is an exception and another rank has raised in
    an earlier call. A rank that raises stays where it is, so it can't have caused that.
    """
    first = max(reports.values(), key=weigh)
    for other in reports.values():
        if isinstance(first, Failed) and isinstance(other, Failed) and weigh(other) == weigh(first):
            is_earlier = other.step is not None and 0 <= other.step < (first.step or 0)
            first = other if is_earlier else first
    return first


def _status(report: Report) -> int | None:
    return report.status if isinstance(report, Exited) else report.error.exit_code


def _is_exit(report: Report) -> bool:
    return isinstance(report, Exited) or report.error.exit_code is not None


def _what(report: Report) -> str:
    if isinstance(report, Failed) and not _is_exit(report):
        return f"raised {shorten(report.error.headline)}"
    return describe_exit(_status(report))


def _reason(report: Report) -> object:
    """Equal for ranks that failed alike, whatever rank or address their messages quote."""
    if _is_exit(report) or isinstance(report, Exited):
        return _status(report)
    return report.error.type, re.sub(r"0x[0-9a-f]+|\d+", "#", shorten(report.error.headline))


def error_details(error: RankError) -> list[str]:
    """The rest of the message, and the innermost frames that are not ours, one the user's own."""
    rest = error.message.strip().splitlines()[1:]
    # A message that quotes a traceback, as a DataLoader's does, ends in the reason.
    lines = [shorten(line) for line in (rest if len(rest) <= 5 else [*rest[:3], "...", rest[-1]])]
    theirs = [frame for frame in error.stack if not is_ours(frame)]
    theirs = [frame for frame, _ in itertools.groupby(theirs)]  # Recursion repeats them.
    shown = theirs[-5:]
    if not any(map(is_users, shown)) and (own := list(filter(is_users, theirs))):
        shown[0] = own[-1]
    for frame in shown:
        where = f"at {frame.file}:{frame.line} in {frame.function}"
        lines.append(shorten(f"{where}: {frame.source}" if frame.source else where))
    return lines


def output_details(output: tuple[str, ...]) -> list[str]:
    """The last lines of stderr; after a fatal signal, the top of the stack that Python dumped."""
    lines = [line for line in output if line.strip() and not _NOISE.match(line)]
    fatal = next((i for i, line in enumerate(lines) if _FATAL_HEADER in line), None)
    shown = lines[-8:] if fatal is None else lines[max(0, fatal - 4) : fatal + 8]
    return ["last stderr:", *(f"  {shorten(line, 200)}" for line in shown)] if shown else []


def _name_hosts(hosts: HostNames, ranks: Iterable[int]) -> str:
    return shorten(", ".join(dict.fromkeys(filter(None, map(hosts.get, ranks)))), 80)


def _victim_line(victims: tuple[int, ...]) -> list[str]:
    return [f"{name_ranks(victims)} failed only after losing a peer"] if victims else []


def from_reports(
    reports: Mapping[int, Report], stage: Stage, hosts: HostNames, logs: AllEvidence | None = None
) -> Verdict:
    """The verdict when some report outweighs a victim's."""
    first = strongest(reports)
    error = first.error if isinstance(first, Failed) else None
    if error and error.diagnosis:
        kind, ranks = error.diagnosis
        verdict = Verdict(kind, ranks, error.message, hints=error.notes, error=error)
        return place(verdict, stage, hosts)
    suspects = {rank: r for rank, r in reports.items() if weigh(r) == weigh(first)}
    alike = [rank for rank, report in suspects.items() if _reason(report) == _reason(first)]
    # A rank that aborts after another has is more likely its victim than a second cause.
    culprits = (first.rank,) if weigh(first) == Weight.ABORT else tuple(sorted(alike))
    others = [r for r in suspects.values() if _reason(r) != _reason(first)]
    victims = tuple(sorted(reports.keys() - set(culprits) - {other.rank for other in others}))
    who = f"{name_ranks(culprits)} on {_name_hosts(hosts, culprits)}"
    if isinstance(first, Exited):
        details, hints = output_details(first.output), first.notes
        if first.status in (-signal.SIGKILL, None) and first.memory:
            details.insert(0, f"it was using {first.memory >> 20} MiB of memory when last seen")
    else:
        details, hints = error_details(first.error), (*first.error.notes, *hints_for(first.error))
    if error and not _is_exit(first):
        kind, summary = (
            FailureKind.EXCEPTION,
            f"{who} failed {stage.where}: {shorten(error.headline)}",
        )
    else:
        what = _what(first) if len(culprits) == 1 else _what(first).replace("was ", "were ", 1)
        kind, summary = FailureKind.EXIT, f"{who} {what} {stage.where}"
        if error and error.message and not error.message.lstrip("-").isdigit():
            details.insert(0, shorten(error.headline))
        details += last_operation(logs or {}, culprits[0])
    details += [f"also, rank {other.rank} {_what(other)}" for other in others[:3]]
    return Verdict(
        kind,
        culprits,
        summary,
        (*details, *_victim_line(victims)),
        tuple(dict.fromkeys(hints)),
        error,
        phase=stage.phase,
        host=hosts.get(first.rank),
        status=_status(first),
        victims=victims,
    )


def place(
    verdict: Verdict,
    stage: Stage,
    hosts: HostNames,
    evidence: AllEvidence | None = None,
    victims: tuple[int, ...] = (),
) -> Verdict:
    """Adds where the group was, and with `evidence` also where each rank was."""
    kind, ranks = verdict.kind, verdict.ranks
    host = _name_hosts(hosts, ranks)
    headline, *rest = verdict.summary.splitlines() or [""]
    parted = kind in (FailureKind.DEADLOCK, FailureKind.MISMATCH, FailureKind.TIMEOUT)
    parting = verdict.parting
    if parting is None:
        parting = tuple(describe_parting(evidence, ranks) if evidence and parted else ())
    stacks = describe_stacks(evidence, ranks) if evidence else []
    return verdict._replace(
        summary=f"{kind} {stage.where}{f' on {host}' if host else ''}: {headline}",
        details=(*rest, *verdict.details, *parting, *stacks, *_victim_line(victims)),
        phase=stage.phase,
        host=hosts.get(ranks[0]) if ranks else None,
        victims=victims,
        evidence=evidence,
    )


def _timed_out(report: Report) -> bool:
    if isinstance(report, Failed):
        return bool(_TIMED_OUT.search(report.error.message))
    return any(map(_WATCHDOG.search, report.output))


def from_victims(
    reports: Mapping[int, Report], explained: Verdict | None, first_left: int | None
) -> Verdict:
    """The verdict when ranks lost a peer and no rank has reported a cause."""
    # A rank that gives up closes its connections, so the others' errors follow from its timeout.
    expired = list(filter(_timed_out, reports.values()))
    first = next(iter(expired or reports.values()))
    error = first.error if isinstance(first, Failed) else None
    said = f"rank {first.rank} {_what(first)}"
    if first_left is not None:
        summary = f"rank {first_left} exited with status 0 while others still needed it"
        return Verdict(FailureKind.EXIT, (first_left,), summary, (said,))
    kind = FailureKind.TIMEOUT if expired else FailureKind.UNREACHABLE
    hints = hints_for(error) if error else ()
    if expired:
        hints += ("Timeouts.collective is torch's limit, unless your code gives its own.",)
    if explained and explained.ranks:
        details = (said, *explained.details)
        return Verdict(kind, explained.ranks, explained.summary, details, hints, error)
    what = "a wait for other ranks ran out" if expired else "ranks lost contact with each other"
    return Verdict(kind, (), f"{what}, and the evidence names no culprit", (said,), hints, error)


def from_host(failure: HostFailed, host: str, stage: Stage) -> Verdict:
    """The verdict when something of ours has broken on a host."""
    error = failure.error
    summary = f"{failure.message} on {host} {stage.where}"
    summary += f": {shorten(error.headline)}" if error else ""
    details = tuple(error_details(error) if error else output_details(failure.output))
    kind, hints = FailureKind(failure.kind), error.notes if error else ()
    return Verdict(
        kind,
        (),
        summary,
        details,
        hints,
        error,
        phase=stage.phase,
        host=host,
        status=failure.status,
    )


def from_silence(
    host: str, node: int | None, ranks: tuple[int, ...], stage: Stage, why: str
) -> Verdict:
    """The verdict on a host that no longer answers."""
    which = name_ranks(ranks) if node is None else f"node {node}, {name_ranks(ranks)}"
    summary = f"host {host} ({which}) became unreachable {stage.where}: {why}"
    hints = (
        "Check that the host and its agent are running, and the network in between.",
        "If it is a Kubernetes pod, look for OOMKilled in its status: when one process runs out of "
        "memory, the whole container is killed.",
    )
    return Verdict(
        FailureKind.UNREACHABLE, ranks, summary, hints=hints, phase=stage.phase, host=host
    )
