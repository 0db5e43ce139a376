"""The exit statuses of a job and of its command, and the way out that waits for nothing."""

import os
import sys

from ..control.engine.printer import finish
from ..system import log

FAILED = 1
MISUSED = 2
INTERRUPTED = 130
#: How long a command that was told to stop waits for a reader that takes nothing.
HASTY_PATIENCE = 1.0


def exit_now(status: int) -> None:
    """Exit without waiting. Each host's keeper sees us go, and kills what we started."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with log.ignoring("flush the output", OSError, RuntimeError):
            stream.flush()
    finish(limit=HASTY_PATIENCE / 4)
    os._exit(status)
