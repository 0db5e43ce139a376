"""The debug log of agents, ranks and the coordinator. Off unless COORDINATOR_LOG is set."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

VARIABLE = "COORDINATOR_LOG"
#: Reports leave these lines out of a rank's last output.
RECORD = re.compile(r"""\{?"?logger(='|": ")coordinator\b""")
#: An agent replaces it, since nobody may be reading its own stderr.
write: Callable[[str], object] = lambda line: os.write(2, f"{line}\n".encode())  # noqa: E731


def debug(event: str, **fields: object) -> None:
    if (style := os.environ.get(VARIABLE, "")) in ("", "0"):
        return
    with contextlib.suppress(Exception):  # Out of descriptors, say. A log must not fail a group.
        import structlog.processors as processors

        stamp = processors.TimeStamper("iso")
        render = processors.JSONRenderer() if style == "json" else processors.KeyValueRenderer()
        record = {"logger": "coordinator", "event": event, **fields, "pid": os.getpid()}
        write(str(render(None, "debug", stamp(None, "debug", record))))


@contextlib.contextmanager
def ignoring(doing: str, *errors: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, for errors that are not expected but must stop nothing."""
    try:
        yield
    except errors as error:
        debug(f"could not {doing}", error=error)
