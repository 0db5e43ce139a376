"""Gathers evidence on a host's ranks, within a bound, whatever state they are in."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from linecache import checkcache, getline
from typing import NamedTuple

from ..diagnosis.digests import Digests, Wanted
from ..diagnosis.evidence import Evidence, RankView
from ..diagnosis.operations import Operation, OperationLog, Stack
from ..diagnosis.questions import Depth, Inspect
from ..model.text import shorten
from ..oplog.reader import LONGEST_TAIL, LogReader
from ..system import log, procfs
from ..system.cgroup import memory_limit, oom_kills
from ..system.executors import in_thread
from ..system.limits import shm_notes
from .children import add_stacks, list_children
from .stackdump import force_stack

_ANSWER_LIMIT = 1.0
_FILES_LIMIT = 0.4
_CHILDREN_LIMIT = 0.6
#: The share of its limits that a brisk inspection takes.
_BRISK = 0.4
#: The entries that a light look takes. Queues are judged from more, once the rank stands still.
_SHORT_TAIL, _QUEUED_TAIL = 16, 128
#: Several times the interval at which Python code gives up the GIL.
_NATIVE_CPU = 0.025
_CANNOT_ANSWER = ("T", "t", "Z", "X")


class InspectionTarget(NamedTuple):
    """What an inspection needs to know of one rank."""

    rank: int
    pid: int
    #: The native id of its main thread, and the rank's descriptor for its stack.
    thread: int | None
    dump_fd: int | None
    output: tuple[str, ...]
    #: None until the rank can be asked.
    ask: Callable[[Depth], Awaitable[RankView]] | None
    log: LogReader | None = None
    #: It may be saving its work, so even a full inspection must do it no harm.
    spared: bool = False


def is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stop is the user's own doing, and does not count."""
    return procfs.stats(pid).state == "T"


def exit_notes(status: int | None, oom_kills_before: int | None) -> tuple[str, ...]:
    """What this host knows about why a process ended so. None stands for an unknown status."""
    if status == -signal.SIGBUS:
        return shm_notes()
    if status not in (-signal.SIGKILL, None) or oom_kills_before is None:
        return ()
    now = oom_kills()
    if now is None or now <= oom_kills_before:
        return ()
    limit = memory_limit()
    return (
        "The kernel's OOM killer has struck: the cgroup's oom_kill counter rose from "
        f"{oom_kills_before} to {now} while the group ran. Use less memory, or raise the limit"
        f"{f' of {limit >> 20} MiB' if limit else ''}.",
    )


def _may_signal(target: InspectionTarget, state: str, depth: Depth, cpu_before: float) -> bool:
    """A group that lives must not be harmed.

    A signal cuts a native sleep or poll short, and the dump can crash a thread that runs Python.
    One that has computed for long without giving up the GIL does not.
    """
    if depth < Depth.LIVE or state in _CANNOT_ANSWER:
        return False
    if depth == Depth.FULL:
        return True
    thread = target.thread or target.pid
    computed = procfs.thread_cpu_seconds(target.pid, thread) - cpu_before
    native = state == "R" and computed > _NATIVE_CPU
    return native or procfs.goes_back_to_sleep(target.pid, thread)


def _result(answer: "asyncio.Future[RankView] | None") -> RankView | None:
    failed = answer is None or not answer.done() or answer.cancelled() or answer.exception()
    return None if answer is None or failed else answer.result()


def _only_late(view: RankView, forced: Stack, log: OperationLog | None) -> bool:
    """Whether an answer after the signal is that of a waiting rank which was short of CPU.

    Otherwise the signal may have ended the call that held the GIL, and the answer would hide that.
    """
    same_place = bool(view.stack) and view.stack[-1][:3] == forced[-1][:3]
    return same_place and (view.is_idle or bool(log and log.waits))


def _read(reader: LogReader | None, depth: Depth, tail: int | None) -> OperationLog | None:
    if reader is None:
        return None
    before = reader.issued
    if tail is not None:
        found = reader.read(tail)
        return reader.read(max(tail, _QUEUED_TAIL)) if found and _has_queues(found) else found
    found = reader.read(LONGEST_TAIL if depth >= Depth.LIVE else _SHORT_TAIL)
    at_rest = found and depth == Depth.LIGHT and found.issued == before
    return reader.read(_QUEUED_TAIL) if found and at_rest and _has_queues(found) else found


def _has_queues(log: OperationLog) -> bool:
    return not all(used.blocking for used in log.communicators.values())


def _totals(target: InspectionTarget) -> Evidence:
    totals = target.log.totals() if target.log else None
    for_cpu = procfs.waited_for_cpu(target.pid, target.thread or target.pid)
    return Evidence(target.rank, "", 0.0, totals=totals and totals._replace(for_cpu=for_cpu))


async def _digests(targets: Sequence[InspectionTarget], wanted: Wanted) -> tuple[Evidence, ...]:
    evidence = tuple(
        Evidence(
            each.rank, "", 0.0, digests=each.log.digests(each.rank, wanted) if each.log else None
        )
        for each in targets
    )
    if not any(seen.digests and seen.digests.histories for seen in evidence):
        return evidence
    return await _annotated(evidence, partial(_annotate_histories, evidence))


async def _examine(target: InspectionTarget, request: Inspect) -> Evidence:
    depth = min(request.depth, Depth.LIVE) if target.spared else request.depth
    patience = _BRISK if request.brisk else 1
    stats, thread = procfs.stats(target.pid, target.thread), target.thread or target.pid
    answer = None
    forced: Stack = ()
    try:
        if depth > Depth.PROCFS and target.ask and stats.state not in _CANNOT_ANSWER:
            cpu = procfs.thread_cpu_seconds(target.pid, thread) if depth == Depth.LIVE else 0.0
            answer = asyncio.ensure_future(target.ask(depth))
            await asyncio.wait([answer], timeout=_ANSWER_LIMIT * patience)
        if answer and not answer.done():
            stats = procfs.stats(target.pid, target.thread)
            if target.dump_fd is not None and _may_signal(target, stats.state, depth, cpu):
                forced = await force_stack(target.pid, thread, target.dump_fd)
        view = _result(answer)
    finally:
        if answer:
            answer.cancel()
    # After the view: a thread that has gone by then has left its operations in the log.
    found = _read(target.log, depth, request.tail)
    if view and forced and not _only_late(view, forced, found):
        view = None
    children = list(list_children(target.pid) if depth > Depth.PROCFS else ())
    if (
        depth >= Depth.LIVE
        and children
        and target.dump_fd is not None
        and not (found and found.waits)
    ):
        with contextlib.suppress(TimeoutError):  # The rest are shown without their stacks.
            asking = add_stacks(children, target.dump_fd, harmless=depth == Depth.LIVE)
            await asyncio.wait_for(asking, _CHILDREN_LIMIT * patience)
    output = target.output if depth >= Depth.LIVE else ()
    seen = Evidence(target.rank, *stats, view, () if view else forced, output)
    return seen._replace(log=found, children=tuple(children))


def _with_sources(stack: Stack) -> Stack:
    return tuple(f._replace(source=shorten(getline(f.file, f.line).strip(), 200)) for f in stack)


def _annotate(seen: Evidence, sourced: Callable[[Stack], Stack]) -> Evidence:
    def with_sites(entries: Sequence[Operation]) -> tuple[Operation, ...]:
        return tuple(entry._replace(site=sourced(entry.site)) for entry in entries)

    return seen._replace(
        forced_stack=sourced(seen.forced_stack),
        children=tuple(child._replace(stack=sourced(child.stack)) for child in seen.children),
        log=seen.log
        and seen.log._replace(
            recent=with_sites(seen.log.recent),
            waits=with_sites(seen.log.waits),
            failed=seen.log.failed and with_sites([seen.log.failed])[0],
            lost=seen.log.lost and with_sites([seen.log.lost])[0],
        ),
    )


def _annotate_histories(evidence: Sequence[Evidence]) -> tuple[Evidence, ...]:
    checkcache()
    sourced = cache(_with_sources)

    def annotate(digests: Digests) -> Digests:
        histories = {
            key: each._replace(
                operations=[e._replace(site=sourced(e.site)) for e in each.operations]
            )
            for key, each in digests.histories.items()
        }
        return digests._replace(histories=histories)

    return tuple(
        seen._replace(digests=seen.digests and annotate(seen.digests)) for seen in evidence
    )


def _annotate_the_dead(evidence: Sequence[Evidence]) -> tuple[Evidence, ...]:
    checkcache()  # An observer outlives edits to the user's files.
    sourced = cache(_with_sources)
    return tuple(_annotate(seen, sourced) if seen.is_gone else seen for seen in evidence)


def _annotate_all(
    targets: Sequence[InspectionTarget], evidence: Sequence[Evidence]
) -> tuple[Evidence, ...]:
    ranks = {target.pid: target.rank for target in targets}
    shared, found = shm_notes(), (procfs.lock_notes(ranks), procfs.connection_notes(ranks))
    checkcache()
    sourced = cache(_with_sources)
    return tuple(
        _annotate(seen, sourced)._replace(
            notes=(*(notes[target.pid] for notes in found if target.pid in notes), *shared)
        )
        for target, seen in zip(targets, evidence, strict=True)
    )


async def examine(targets: Sequence[InspectionTarget], request: Inspect) -> tuple[Evidence, ...]:
    """Takes no time to read /proc, at most a second for a light look, and otherwise three."""
    targets, depth = list(targets), request.depth
    if depth == Depth.DIGESTS:
        return await _digests(targets, request.wanted or Wanted())
    if depth == Depth.TOTALS:
        return tuple(map(_totals, targets))
    if depth == Depth.PROCFS:
        evidence = tuple([await _examine(target, request) for target in targets])
    else:
        evidence = tuple(await asyncio.gather(*(_examine(target, request) for target in targets)))
    if depth >= Depth.LIVE:
        return await _annotated(evidence, partial(_annotate_all, targets, evidence))
    if depth == Depth.PROCFS and any(seen.is_gone and seen.log for seen in evidence):
        return await _annotated(evidence, partial(_annotate_the_dead, evidence))
    return evidence


async def _annotated(
    evidence: tuple[Evidence, ...], annotate: Callable[[], tuple[Evidence, ...]]
) -> tuple[Evidence, ...]:
    # On a thread that can be left behind: the rank may be stuck on the files that we read.
    with log.ignoring("add source lines and the host's notes to the evidence", Exception):
        return await asyncio.wait_for(in_thread("facts", annotate), _FILES_LIMIT)
    return evidence
