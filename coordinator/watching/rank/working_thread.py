"""Finds the thread that does a rank's work.

That is the one which called `init_process_group`, except under frameworks such as Ray Train. They
make the group on one thread, and run the user's function on another.
"""

import sys
import threading

from ...diagnosis import stacks
from ...oplog.writer import LogWriter
from ...probe.view.frames import stack_of
from ...system.overrides import no_collection


def working_thread(first: int, log: LogWriter) -> int:
    """`first` has made the default group. It is passed over only while it shows no sign of work."""
    communicating = log.sites.threads
    with no_collection():
        frames = sys._current_frames()
    # First, or a cycle would keep the other frames alive, and with them a destroyed group.
    del frames[threading.get_ident()]
    if first in frames and first in communicating:
        return first
    in_users_code = [
        thread
        for thread, frame in frames.items()
        if any(stacks.is_users(f) and not stacks.is_ours(f) for f in stack_of(frame, sources=False))
    ]
    if first in in_users_code:
        return first
    preferred = [thread for thread in in_users_code if thread in communicating]
    candidates = preferred or in_users_code
    return log.main_thread if log.main_thread in candidates else next(iter(candidates), first)
