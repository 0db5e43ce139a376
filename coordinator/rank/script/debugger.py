"""Gives pdb, and what is built on it, the terminal: one rank at a time, while the group waits."""

import contextlib
import fcntl
import os
import pdb
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.messages import Debugging, Notice
from ...system import log
from ..context import RankContext


def install(ctx: RankContext, flush_output: Callable[[], None]) -> None:
    """For the rest of the process's life."""
    interact, pid, depth = pdb.Pdb.interaction, os.getpid(), 0

    def interaction(debugger: pdb.Pdb, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth or os.getpid() != pid:  # pdb's own `debug` command, or a fork of the rank.
            return interact(debugger, *args, **kwargs)
        prompt, depth = debugger.prompt, depth + 1
        ctx._send(Debugging(ctx.rank, at_prompt=True))
        if not os.isatty(0):
            text = (
                "is at a debugger's prompt, with no terminal; deadlines wait while it reads stdin"
            )
            ctx._send(Notice(ctx.rank, f"rank {ctx.rank} {text}"))
        try:
            with _on_terminal(flush_output) if os.isatty(0) else contextlib.nullcontext():
                debugger.prompt = f"[rank {ctx.rank}] {prompt}" if os.isatty(1) else prompt
                return interact(debugger, *args, **kwargs)
        finally:
            debugger.prompt, depth = prompt, depth - 1
            ctx._send(Debugging(ctx.rank, at_prompt=False))

    pdb.Pdb.interaction = interaction  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def _on_terminal(flush_output: Callable[[], None]) -> Iterator[None]:
    """Standard output goes there too, past labels, filters and redirections."""
    with contextlib.ExitStack() as undo:
        # It fails if the terminal was opened only for reading. The prompt then goes the usual way.
        with log.ignoring("take the terminal", OSError):
            fcntl.lockf(0, fcntl.LOCK_EX)
            undo.callback(fcntl.lockf, 0, fcntl.LOCK_UN)
            sys.stdout.flush()
            flush_output()  # Or the rank's last lines would land in the middle of its prompt.
            undo.callback(os.close, piped := os.dup(1))
            undo.callback(os.dup2, piped, 1)
            undo.callback(sys.stdout.flush)
            os.dup2(0, 1)
        yield
