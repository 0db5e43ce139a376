"""Gets the stack of a rank that can't answer, because something holds its GIL."""

import asyncio
import codecs
import ctypes
import os
import re

from ...diagnosis.evidence import DUMP_SIGNAL, Frame, Stack
from ...system.procfs import catches

_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}
_POLL, _POLLS = 0.02, 20


def _signal_thread(pid: int, thread: int) -> bool:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):
        return not libc.tgkill(pid, thread, DUMP_SIGNAL)
    number = _TGKILL.get(os.uname().machine)
    return number is not None and not libc.syscall(number, pid, thread, DUMP_SIGNAL)


def _unescape(text: str) -> str:
    return re.sub(
        r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}", lambda m: codecs.decode(m[0], "unicode_escape"), text
    )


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
            if not _signal_thread(pid, thread):
                return ()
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
