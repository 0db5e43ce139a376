"""Gathers evidence on a host's ranks, within a bound, whatever state they are in."""

import asyncio
import contextlib
import linecache
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ..protocol.evidence import Evidence, Inside, Stack
from ..protocol.messages import Depth
from ..protocol.stacks import blocked_in
from ..protocol.text import shorten
from ..wire.limits import shm_notes
from . import facts
from .cgroup import memory_limit, oom_kills
from .stackdump import force_stack

__all__ = ["Subject", "examine", "exit_notes", "is_stopped", "oom_kills"]

_ANSWER_LIMIT = 1.0
_FILES_LIMIT = 0.4
_CANNOT_ANSWER = ("T", "t", "Z", "X")


class Subject(NamedTuple):
    rank: int
    pid: int
    #: The native id of the thread that runs steps, and the rank's descriptor for its stack.
    thread: int | None
    dump_fd: int | None
    output: tuple[str, ...]
    #: None until the rank can be asked.
    ask: Callable[[Depth], Awaitable[Inside]] | None


def is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stop is the user's own doing, and does not count."""
    return facts.vitals(pid).state == "T"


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


def _may_signal(subject: Subject, state: str, depth: Depth) -> bool:
    """A signal cuts a native sleep or poll short, which must not happen to a group that lives."""
    if depth < Depth.LIVE or state in _CANNOT_ANSWER:
        return False
    thread = subject.thread or subject.pid
    return depth == Depth.FULL or state == "R" or facts.waits_for_lock(subject.pid, thread)


def _result(answer: "asyncio.Future[Inside] | None") -> Inside | None:
    failed = answer is None or not answer.done() or answer.cancelled() or answer.exception()
    return None if answer is None or failed else answer.result()


def _only_late(inside: Inside, forced: Stack) -> bool:
    """Whether an answer after the signal is that of a waiting rank which was short of CPU.

    Otherwise the signal may have ended the call that held the GIL, and the answer would hide that.
    """
    same_place = bool(inside.stack) and inside.stack[-1][:3] == forced[-1][:3]
    return same_place and (inside.step is None or blocked_in(inside.stack) is not None)


async def _examine(subject: Subject, depth: Depth) -> Evidence:
    vitals = facts.vitals(subject.pid, subject.thread)
    answer = None
    forced: Stack = ()
    try:
        if depth > Depth.GLANCE and subject.ask and vitals.state not in _CANNOT_ANSWER:
            answer = asyncio.ensure_future(subject.ask(depth))
            await asyncio.wait([answer], timeout=_ANSWER_LIMIT)
        if answer and not answer.done():
            vitals = facts.vitals(subject.pid, subject.thread)
            if subject.dump_fd is not None and _may_signal(subject, vitals.state, depth):
                forced = await force_stack(
                    subject.pid, subject.thread or subject.pid, subject.dump_fd
                )
        inside = _result(answer)
        if inside and forced and not _only_late(inside, forced):
            inside = None
    finally:
        if answer:
            answer.cancel()
    output = subject.output if depth >= Depth.LIVE else ()
    return Evidence(subject.rank, *vitals, inside, () if inside else forced, output)


def _with_sources(stack: Stack) -> Stack:
    lines = (linecache.getline(frame.file, frame.line).strip() for frame in stack)
    return tuple(
        f._replace(source=shorten(line, 200)) for f, line in zip(stack, lines, strict=True)
    )


def _annotate(subjects: Sequence[Subject], evidence: Sequence[Evidence]) -> tuple[Evidence, ...]:
    ranks = {subject.pid: subject.rank for subject in subjects}
    shared, found = shm_notes(), (facts.lock_notes(ranks), facts.connection_notes(ranks))
    linecache.checkcache()  # An agent outlives edits to the user's files.
    return tuple(
        seen._replace(
            forced_stack=_with_sources(seen.forced_stack),
            notes=(*(notes[subject.pid] for notes in found if subject.pid in notes), *shared),
        )
        for subject, seen in zip(subjects, evidence, strict=True)
    )


async def _annotated(
    subjects: Sequence[Subject], evidence: tuple[Evidence, ...]
) -> tuple[Evidence, ...]:
    """On a thread that can be left behind: the rank may be stuck on the files that we read."""
    loop, done, results = asyncio.get_running_loop(), asyncio.Event(), [evidence]

    def work() -> None:
        try:
            results.append(_annotate(subjects, evidence))
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

    with contextlib.suppress(TimeoutError, RuntimeError):  # The latter: no thread to be had.
        threading.Thread(target=work, name="coordinator-facts", daemon=True).start()
        await asyncio.wait_for(done.wait(), _FILES_LIMIT)
    return results[-1]


async def examine(subjects: Sequence[Subject], depth: Depth) -> tuple[Evidence, ...]:
    """Takes no time for a glance, at most a second for a probe, and at most two otherwise."""
    subjects = list(subjects)
    if depth == Depth.GLANCE:
        return tuple([await _examine(subject, depth) for subject in subjects])
    evidence = tuple(await asyncio.gather(*(_examine(subject, depth) for subject in subjects)))
    return await _annotated(subjects, evidence) if depth >= Depth.LIVE else evidence
