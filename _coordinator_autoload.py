"""The entry point that torch calls at the end of `import torch`, in every program that has it.

An error here would break that import. So this module imports nothing unless it is asked to watch,
and it lies outside the package, whose name a file of the user's may have taken.
"""

import os
import sys


def load() -> None:
    watched, wrapped = os.environ.get("COORDINATOR_WATCH"), os.environ.get("COORDINATOR_WRAPPED")
    if not (watched or wrapped):
        return
    try:
        from importlib.util import find_spec

        found = find_spec("coordinator")
        origin = found.origin if found else None
        if origin and not os.path.exists(os.path.join(os.path.dirname(origin), "watching")):
            raise ImportError(f"{origin} hides the package of that name")
        if wrapped:  # By `coordinator run --no-python`.
            from coordinator.rank.script.wrapped import attach_at_init

            attach_at_init()
        if watched:
            from coordinator.watching.hook import watch_by_variable

            watch_by_variable()
    except Exception as error:
        print(f"coordinator: this process is not watched: {error!r}", file=sys.stderr)
