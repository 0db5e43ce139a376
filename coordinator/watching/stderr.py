"""Our lines on the job's stderr."""

import contextlib
import os
import select

from ..model.text import plain
from ..system.clock import dated


def write_line(fd: int, text: str) -> None:
    """Begins a new line first, since a progress bar may have left one open."""
    rest = f"\ncoordinator: {dated(plain(text), os.isatty(fd))}\n".encode(errors="backslashreplace")
    writable = select.poll()
    writable.register(fd, select.POLLOUT)
    with contextlib.suppress(OSError):  # Nobody reads it any more.
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                writable.poll()


def say(text: str) -> None:
    write_line(2, text)
