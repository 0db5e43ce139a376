"""Gets the stack of a rank that can't answer, because something holds its GIL."""

import asyncio
import codecs
import os
import re

from ..diagnosis.evidence import DUMP_SIGNAL
from ..diagnosis.operations import Frame, Stack
from ..system.procfs import catches
from ..system.syscalls import tgkill

_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_POLL, _POLLS = 0.02, 20


def _unescape(text: str) -> str:
    escape = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}"
    return re.sub(escape, lambda match: codecs.decode(match[0], "unicode_escape"), text)


def parse(dump: str) -> Stack:
    """faulthandler's text, which has the innermost frame first."""
    return tuple(
        Frame(_unescape(file), int(line) if line.isdigit() else 0, _unescape(function))
        for file, line, function in reversed(_FRAME.findall(dump))
    )


async def force_stack(pid: int, thread: int, dump_fd: int) -> Stack:
    """Empty if the thread has not written it within half a second."""
    path = f"/proc/{pid}/fd/{dump_fd}"
    try:
        # Without our handler, the signal would end the process.
        if "coordinator-stack" not in os.readlink(path) or not catches(pid, DUMP_SIGNAL):
            return ()
        with open(path, "rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            tgkill(pid, thread, DUMP_SIGNAL)
            dump = b""
            for _ in range(_POLLS):
                await asyncio.sleep(_POLL)
                more = file.read()
                if dump.endswith(b"\n") and not more:
                    break
                dump += more
    except OSError:
        return ()
    return parse(dump.decode(errors="replace"))
