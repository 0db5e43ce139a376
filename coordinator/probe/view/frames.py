"""Reads the frames of other threads, without disturbing them."""

import contextlib
import faulthandler
import linecache
import os
from types import FrameType

from ...diagnosis.evidence import DUMP_SIGNAL
from ...diagnosis.operations import Frame, Stack
from ...model.text import shorten
from ...system.syscalls import memfd_create

#: Of a deeper stack the middle is left out. The user's code may be at either end, as in an import.
_INNERMOST, _OUTERMOST = 56, 24


def describe_frame(frame: FrameType, with_source: bool) -> Frame:
    code, line = frame.f_code, frame.f_lineno or 0
    source = linecache.getline(code.co_filename, line) if with_source else ""
    return Frame(code.co_filename, line, code.co_name, shorten(source.strip(), 200))


def stack_of(frame: FrameType | None, *, sources: bool) -> Stack:
    found: list[FrameType] = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    del found[_INNERMOST:-_OUTERMOST]
    return tuple(describe_frame(each, sources) for each in reversed(found))


def enable_stack_dump(undo: contextlib.ExitStack) -> int:
    """Makes a thread write its stack to the returned file on `DUMP_SIGNAL`, GIL or no GIL."""
    fd = memfd_create("coordinator-stack")
    undo.callback(os.close, fd)
    # Other threads keep running during the dump, so walking their frames could crash.
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=False)
    undo.callback(faulthandler.unregister, DUMP_SIGNAL)
    return fd
