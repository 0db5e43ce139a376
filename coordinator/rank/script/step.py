"""A script's one step, after which the process ends as under `python`, whether or not it failed."""

import os
import signal
from collections.abc import Callable

from ...diagnosis.evidence import Failed
from ...protocol.messages import Done
from ...wire.exceptions import capture
from .. import exiting
from ..context import RankContext
from ..link import AgentLink
from . import debugger
from .exec_calls import ExecCalls, RankState
from .wrapper import CommandFailed, CommandRunner


def run_script(
    script: Callable[[], object], ctx: RankContext, link: AgentLink, state: RankState
) -> int:
    """Runs it, and tells the agent how it ended. Returns the status to exit with."""
    pid, failed = os.getpid(), None
    debugger.install(ctx, link.flush_output)
    ExecCalls(ctx, link, state).install()
    ctx._run_command = CommandRunner(ctx, link, state).run
    try:
        _run(script)
        _end()
    except CommandFailed as failure:
        failed = Failed(ctx.rank, state.step, failure.error)
    except BaseException as error:
        failed = Failed(ctx.rank, state.step, capture(error))
    status = failed.error.exit_status if failed else 0
    if os.getpid() != pid:  # The script forked, and the child ran on to here.
        os._exit(status)
    link.step = None
    if failed:
        # The abort's SIGTERM is for scripts that still run. This one's handler must not see it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        link.send(failed)
        _end()
    else:
        link.send(tuple(Done(ctx.rank, state.step)))
    return status


def _run(script: Callable[[], object]) -> None:
    try:
        script()
    except SystemExit as error:
        if error.code not in (None, 0):
            raise


def _end() -> None:
    exiting.join_threads(None)
    exiting.run_exit_hooks()
