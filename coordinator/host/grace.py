"""Signals for a host's ranks, and the time that they get to save their work after one.

Only a rank itself is signalled. Its children, such as a loader's workers, have no handler of the
user's, and the rank may need them for its checkpoint. The sweep ends them afterwards.
"""

import asyncio
import math
import os
import signal
import time
from collections.abc import Collection, Mapping

from ..diagnosis import stacks
from ..diagnosis.endings import Ending
from ..diagnosis.evidence import Evidence, Failed, RankError
from ..diagnosis.questions import Depth, Inspect
from ..observer.observer import Observer
from ..protocol import messages as m
from ..system.processes import FORWARDED_SIGNALS
from .rank_handles import RankHandle
from .uplink import Uplink

#: A signal is held back for this long. Ranks answer the last inspection in less, and a scheduler
#: that signals every process has reached the agent by then. Slurm may reach another node first.
_HOLD = 1.0 if "SLURM_STEP_ID" in os.environ else 0.1
#: The least time between a signal and SIGKILL, and between two looks at ranks that are stuck.
_MOMENT = 0.2


def _position(seen: Evidence | None) -> object:
    """Where a rank waits, such that it changes once a handler runs. None if that can't be told."""
    if not (seen and seen.log and seen.view) or seen.view.background or seen.view.threads:
        return None
    # A wait of ours polls, and so moves about in our frames and the standard library's.
    theirs = [f[:3] for f in seen.stack if not (stacks.is_ours(f) or stacks.is_standard(f))]
    return seen.log.issued, seen.log.completions, theirs


class Grace:
    def __init__(
        self, handles: Mapping[int, RankHandle], uplink: Uplink, observer: Observer
    ) -> None:
        self._observer = observer
        self._handles, self._uplink = handles, uplink
        #: The id of the step that runs a script, once there is one.
        self.script_step: int | None = None
        #: By signal: when the agent itself last got it, as from a scheduler that signals every
        #: process of a job. The ranks then have it too.
        self._from_outside: dict[int, float] = {}
        #: The signal that the job stops with, and when the ranks were first sent it.
        self._stop_signal: int | None = None
        self._began = math.inf
        self._held_until = 0.0
        self._signalled: set[int] = set()
        #: The ranks that had a handler when they were signalled, and those that Ctrl-C ended.
        self._handling: set[int] = set()
        self._interrupted: set[int] = set()
        self._errors: dict[int, RankError] = {}
        self._stuck: set[int] = set()
        self._cut_short = asyncio.Event()

    @property
    def runs_script(self) -> bool:
        return self.script_step is not None

    def note_own_signal(self, number: int) -> None:
        """The agent's process has been sent this."""
        if self.runs_script:
            self._from_outside[number] = time.monotonic()
            if number not in FORWARDED_SIGNALS:
                self._uplink.send(m.HostSignalled())

    async def forward(self, number: int) -> None:
        """Passes a warning on, unless the ranks have had it from outside."""
        await asyncio.sleep(_HOLD)
        if not self._take_from_outside(number):
            for handle in self._handles.values():
                handle.send_signal(number)

    def spares(self, handle: RankHandle) -> bool:
        """Whether the rank may be saving its work, so that a look at it must be harmless."""
        number = self._stop_signal
        return number is not None and number != signal.SIGINT and handle.catches(number)

    def note_stop(self, number: int) -> None:
        """The job is stopped by this signal."""
        self._stop_signal, self._held_until = number, time.monotonic() + _HOLD

    async def warn_of_stop(self, number: int) -> None:
        """Signals the ranks that have a handler, ahead of the verdict.

        The others would die, with nothing saved and before we know where they were. So would a
        rank that is stuck in native code, of the KeyboardInterrupt that Python makes of SIGINT.
        """
        await asyncio.sleep(self._held_until - time.monotonic())
        handling = (each for each in self._handles.values() if each.catches(number))
        waits_for_verdict = number == signal.SIGINT
        self._signal([h for h in handling if not (waits_for_verdict and h.owes_a_view)], number)

    def note_failure(self, failed: Failed) -> None:
        """Shows an error that follows the signal, which the verdict will not."""
        if failed.recovery:
            return
        error, outside = failed.error, self._from_outside.keys() - set(FORWARDED_SIGNALS)
        stopping = self._stop_signal is not None or any(map(self._is_recent, outside))
        if error.type == "KeyboardInterrupt":
            self._interrupted.add(failed.rank)
        elif (stopping or failed.rank in self._handling) and error.exit_code is None:
            self._errors.setdefault(failed.rank, error)
            if not error.lost_peer:
                text = error.traceback.encode(errors="backslashreplace")
                self._uplink.output(failed.rank, "stderr", text)

    def cut_short(self) -> None:
        self._cut_short.set()

    async def run(self, kill: m.Kill) -> tuple[Ending, ...]:
        """Signals the ranks that have not been yet, and waits until all are gone or time is up."""
        await asyncio.sleep(self._held_until - time.monotonic())
        ours = [each for each in self._handles.values() if each.may_be_signalled]
        number = kill.signal if self.runs_script else signal.SIGTERM
        exiting = {each.rank for each in ours if self._has_ended_its_script(each)}
        self._signal([each for each in ours if each.alive and each.rank not in exiting], number)
        left = max(self._began + kill.grace - time.monotonic(), min(kill.grace, _MOMENT))
        waits = [
            asyncio.create_task(self._until_gone(ours)),
            asyncio.create_task(self._cut_short.wait()),
        ]
        if kill.stuck:
            waits.append(asyncio.create_task(self._watch_stuck(ours, kill.stuck)))
        await asyncio.wait(waits, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
        told = (
            ours
            if self._stop_signal
            else [h for h in ours if h.rank in self._signalled or (h.alive and h.rank in exiting)]
        )
        return tuple(map(self._ending, told))

    def _has_ended_its_script(self, handle: RankHandle) -> bool:
        """Such a rank may be writing out its files, so a failure brings it no signal.

        The coordinator can't tell us, since the rank's answer may have crossed its `Kill`.
        """
        handle.catch_up()
        return self.runs_script and not self._stop_signal and handle.last_done == self.script_step

    def _ending(self, handle: RankHandle) -> Ending:
        rank, alive = handle.rank, handle.alive
        stuck = alive and rank in self._stuck
        status = -signal.SIGINT if rank in self._interrupted else handle.status
        return Ending(rank, alive, status, self._errors.get(rank), stuck)

    def _is_recent(self, number: int) -> bool:
        return time.monotonic() - self._from_outside.get(number, -math.inf) < m.SAME_SIGNAL_SECONDS

    def _take_from_outside(self, number: int) -> bool:
        recent = self._is_recent(number)
        self._from_outside.pop(number, None)
        return recent

    def _signal(self, handles: Collection[RankHandle], number: int) -> None:
        """No rank gets the signal that stops it twice: its handler would interrupt its own save."""
        self._began = min(self._began, time.monotonic())
        if self._take_from_outside(number):
            self._signalled.update(self._handles)
        for handle in handles:
            if handle.rank not in self._signalled:
                handle.catch_up()  # What it has raised so far is not of our making.
                self._signalled.add(handle.rank)
                self._handling |= {handle.rank} if handle.catches(number) else set()
                handle.ask_to_stop(number)
            handle.send_signal(signal.SIGCONT)

    @staticmethod
    async def _until_gone(handles: Collection[RankHandle]) -> None:
        for handle in handles:
            await handle.ended.wait()

    async def _watch_stuck(self, handles: Collection[RankHandle], stuck: Collection[int]) -> None:
        """Tells the coordinator whether all that is left here still stands in the deadlock.

        The exit of a peer may yet free such a rank, whose handler then runs.
        """
        were = {each.rank: _position(each.last_seen) for each in handles if each.rank in stuck}
        look = Inspect(0, Depth.LIGHT)
        while True:
            await asyncio.sleep(_MOMENT)
            living = [each for each in handles if each.alive]
            known = [each.rank for each in living if were.get(each.rank)]
            found = await self._observer.examine(look, only=known)
            self._stuck = {seen.rank for seen in found if _position(seen) == were[seen.rank]}
            self._uplink.send(m.OnlyStuck(len(self._stuck) == len(living)))
