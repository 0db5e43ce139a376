"""The start of an observer's process. A rank waits for its fork, so that comes before imports."""

import os


def main(listener: str) -> None:
    if os.fork():
        os._exit(0)
    from .observing import observe

    observe(int(listener))
