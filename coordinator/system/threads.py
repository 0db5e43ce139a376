"""All our threads are daemons. Those of `concurrent.futures` would hold up the exit."""

import threading
from collections.abc import Callable


def daemon_thread(name: str, work: Callable[..., object], *args: object) -> threading.Thread:
    """Not started yet. Reports tell our threads from the user's by the prefix of their names."""
    return threading.Thread(target=work, args=args, name=f"coordinator-{name}", daemon=True)
