"""The start of an observer's process. A rank waits for its fork, which precedes most imports."""

import os

from ...system.syscalls import resume_every


def main(listener: str) -> None:
    waiting, ready = os.pipe()
    if os.fork():
        os.close(ready)
        os.read(waiting, 1)
        os._exit(0)
    resume_every(1)  # Or else, once stopped, it would hold the job's stderr for ever.
    os.close(waiting)
    os.close(ready)
    from .observing import observe

    observe(int(listener))
