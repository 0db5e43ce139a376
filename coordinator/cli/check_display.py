"""What `check` shows: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ..model.status import Event, Status
from ..model.text import name_ranks, printable, shorten

if TYPE_CHECKING:
    from rich.console import RenderableType


class Display:
    """Shows nothing."""

    def tell(self, event: Event) -> None:
        pass

    @contextlib.contextmanager
    def showing(self, status: Callable[[], Status]) -> Iterator[None]:
        yield


class LineDisplay(Display):
    def tell(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # A reader that left is no reason to stop the check.
            if event.kind == "phase_finished" and event.phase:
                seconds = self._status().timings[event.phase]
                print(f"ok    {event.phase:<18} {_duration(seconds):>8}", flush=True)
            elif event.kind == "failed":
                print(f"FAIL  {event.phase}", flush=True)
            elif event.kind in ("progress", "waiting", "notice"):
                print(f"      {event.phase}: {_message(event)}", flush=True)

    @contextlib.contextmanager
    def showing(self, status: Callable[[], Status]) -> Iterator[None]:
        self._status = status
        yield


class TableDisplay(Display):
    def __init__(self) -> None:
        from rich.spinner import Spinner

        self._unicode = sys.stdout.encoding.lower().startswith("utf")
        self._spinner = Spinner("dots" if self._unicode else "line", style="cyan")
        self._began: dict[str | None, float] = {}
        self._notes: dict[str | None, str] = {}
        self._failed_at: float | None = None

    def tell(self, event: Event) -> None:
        if event.kind == "phase_started":
            self._began[event.phase] = event.time
        elif event.kind == "failed":
            self._failed_at = event.time
        elif event.kind in ("progress", "waiting"):
            self._notes[event.phase] = _message(event)
        elif event.kind == "notice":
            print(_message(event))

    @contextlib.contextmanager
    def showing(self, status: Callable[[], Status]) -> Iterator[None]:
        from rich.live import Live

        with Live(get_renderable=lambda: self._draw(status()), refresh_per_second=12):
            yield

    def _draw(self, status: Status) -> "RenderableType":
        from rich import table

        grid = table.Table.grid(padding=(0, 2))
        for width in (1, 17):
            grid.add_column(min_width=width, no_wrap=True)
        for width in (9, 8):
            grid.add_column(min_width=width, no_wrap=True, justify="right")
        grid.add_column()
        for phase in status.phases:
            grid.add_row(*self._row(status, phase))
        return grid

    def _row(self, status: Status, phase: str) -> list["RenderableType"]:
        from rich.text import Text

        tick, cross, dot = "✓✗·" if self._unicode else "+x."
        done = sum(phase in rank.timings for rank in status.ranks)
        count = f"{done}/{len(status.ranks)} ranks"
        if phase in status.timings:
            took = _duration(status.timings[phase])
            return [Text(tick, "green"), phase, Text(count, "dim"), took]
        if phase not in self._began:
            return [Text(dot, "dim"), Text(phase, "dim")]
        elapsed = _duration((self._failed_at or time.time()) - self._began[phase])
        if error := status.error:
            cause = f"{error.kind} on {name_ranks(error.ranks)}" if error.ranks else error.kind
            return [Text(cross, "red"), Text(phase, "red"), count, elapsed, Text(cause, "red")]
        note = Text(shorten(self._notes.get(phase, ""), 200), "yellow")
        return [self._spinner, Text(phase, "bold"), count, elapsed, note]


def choose_display() -> Display:
    live = sys.stdout is not None and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return TableDisplay() if live else LineDisplay()


def summary(status: Status, proved: Mapping[str, Sequence[str]], seconds: float) -> Iterator[str]:
    """The last lines of a check that passed."""
    hosts = Counter(printable(str(rank.host)) for rank in status.ranks)
    devices = dict.fromkeys(str(rank.device) for rank in status.ranks)
    places = ", ".join(f"{host} ({count})" for host, count in hosts.items())
    size = len(status.ranks)
    yield ""
    yield f"hosts       {shorten(places)}"
    yield f"devices     {', '.join(devices)}"
    yield f"groups      {', '.join(proved)}"
    yield f"proved      {', '.join(op for op in proved['world'] if not op.startswith('ctx '))}"
    yield f"all-reduce  {status.all_reduce or f'none: {status.all_reduce_reason}'}"
    if status.all_reduce and status.all_reduce_reason:
        yield f"            not the fast path: {printable(status.all_reduce_reason)}"
    yield ""
    yield f"{size} rank{'s' * (size > 1)} started, passed and closed in {_duration(seconds)}."


def _message(event: Event) -> str:
    return printable(event.message if event.rank is None else f"rank {event.rank}: {event.message}")


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
