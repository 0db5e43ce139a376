"""The terminal that ranks inherit as their standard input, if they do."""

import os
import termios

from ..system import log


class Terminal:
    """A debugger turns the echo off while it reads, and may be killed before it turns it on."""

    def __init__(self) -> None:
        self._modes = termios.tcgetattr(0) if os.isatty(0) else None

    def restore(self) -> None:
        if self._modes:
            with log.ignoring("restore the terminal", termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
