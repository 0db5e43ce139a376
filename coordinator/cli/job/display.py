"""What every node of a job shows: its own ranks' output, the news, and the one verdict."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...control.engine.printer import finish, say, say_dated
from ...diagnosis.report.data import traceback_in
from ...job.logs import AttemptPrinter, LogSettings
from ...model.text import printable
from ...system.executors import in_thread
from ..exiting import complain, report, require_writable


class CommandDisplay:
    def __init__(self, logs: LogSettings | None = None, report_file: Path | None = None) -> None:
        require_writable(report_file)
        self._logs, self._report_file = logs or LogSettings(), report_file
        #: Where the next report belongs. One that comes between two attempts is the whole job's.
        self._folder = self._logs.folder

    def begin(self, attempt: int, ranks: Sequence[int]) -> AttemptPrinter:
        printer = AttemptPrinter(self._logs, attempt, ranks, complain)
        self._folder = printer.folder
        return printer

    def news(self, message: str, details: tuple[str, ...] = ()) -> None:
        say_dated("\n  ".join(map(printable, [f"coordinator: {message}", *details])))

    async def write_output(self) -> bool:
        """Waits until the ranks' output is written or given up. Returns whether it is whole."""
        return await in_thread("output", finish)

    def failure(self, data: dict[str, Any], is_printed: bool = True) -> None:
        if is_printed:
            if trace := traceback_in(data):
                say(trace.removesuffix("\n"))
            report(data)
        for file in filter(
            None, (self._report_file, self._folder and self._folder / "report.json")
        ):
            try:
                file.write_text(json.dumps(data, indent=1) + "\n")
            except OSError as trouble:
                complain(f"can't write the report to {file}: {trouble.strerror}")
        self._folder = self._logs.folder
