"""Opens a rank's log, and tells the user what it can't record. It needs no torch."""

import contextlib

from ...oplog.writer import LogWriter
from ..context import RankContext
from ..observe.torch_private import current_stream


def tell(ctx: RankContext, fact: str, consequence: str) -> None:
    """The user hears of each fact once, from the first rank that meets it."""
    ctx._notice(f"{fact}, {consequence} (first seen on rank {ctx.rank})", topic=fact)


def open_log(ctx: RankContext, undo: contextlib.ExitStack) -> LogWriter:
    """On the thread that runs steps."""

    def tell_of_loss(reason: str) -> None:
        tell(
            ctx,
            f"a rank's operations are no longer all recorded, because {reason}",
            "so a hang may show only as a timeout, and an error in a call ends the group even "
            "with recover=",
        )

    log = LogWriter(tell_of_loss, current_stream)
    undo.callback(log.close)
    return log
