"""Where an observer's words go: to the stderr of `coordinator watch`, or else to a rank's."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from ...system import local_socket
from ...system.executors import SerialExecutor, call_soon
from ..settings import WatchSettings
from ..stderr import write_line

#: For the command's helper to answer.
_HELPER_LIMIT = 2.0
#: The command's stderr is kept for this long after the command, which ranks may outlive.
_AFTER_THE_COMMAND = 2.5
#: Further lines are dropped while this many wait for a reader.
_MOST_QUEUED = 64


class JobOutput:
    """Writes on threads, since a full pipe or a hung file system must not stop the observer."""

    def __init__(self, settings: WatchSettings, ranks_stderr: Callable[[], int | None]) -> None:
        self._report, self._ranks_stderr = settings.report, ranks_stderr
        self._lines, self._files = SerialExecutor("lines"), SerialExecutor("files")
        self._commands_stderr: int | None = None
        self._loop = asyncio.get_running_loop()
        if settings.command:
            self._lines.put(partial(self._fetch_stderr, settings.command))

    def say(self, text: str) -> None:
        if self._lines.queued < _MOST_QUEUED:
            fd = self._ranks_stderr()
            self._lines.put(partial(self._write, None if fd is None else os.dup(fd), text))

    def save(self, report: bytes, on_error: Callable[[str], None]) -> None:
        """Does nothing unless this host's user has named a file."""

        def write(path: str) -> None:
            try:
                Path(path).write_bytes(report)
            except OSError as error:
                on_error(f"can't write the report to {path}: {error.strerror}")

        if self._report:
            self._files.put(partial(write, self._report))

    def written(self) -> list[Future[None]]:
        """Futures that are done when all that was given so far is written."""
        return [each.submit(lambda: None) for each in (self._files, self._lines)]

    def _fetch_stderr(self, name: str) -> None:
        # The command may be on another host, or may have ended.
        with contextlib.suppress(OSError), local_socket.connect(name, _HELPER_LIMIT) as sock:
            if len(descriptors := socket.recv_fds(sock, 1, 2)[1]) == 2:
                self._commands_stderr, command = descriptors
                call_soon(self._loop, self._loop.add_reader, command, self._command_ended, command)

    def _command_ended(self, pidfd: int) -> None:
        def let_go() -> None:
            fd, self._commands_stderr = self._commands_stderr, None
            if fd is not None:
                os.close(fd)

        self._loop.remove_reader(pidfd)
        self._loop.call_later(_AFTER_THE_COMMAND, self._lines.put, let_go)

    def _write(self, ranks_stderr: int | None, text: str) -> None:
        fd = ranks_stderr if self._commands_stderr is None else self._commands_stderr
        if fd is not None:
            write_line(fd, text)
        if ranks_stderr is not None:
            os.close(ranks_stderr)
