"""How commands end: exit statuses, messages and signals."""

import os
import re
import signal
import sys
from collections.abc import Coroutine
from typing import Any

from ..control.engine.printer import finish, say
from ..model.errors import FailureKind, GroupError
from ..model.text import signal_name
from ..system import log

FAILED = 1
MISUSED = 2
INTERRUPTED = 130
#: How long a command that was told to stop waits for a reader that takes nothing.
_HASTY_PATIENCE = 1.0
_OPTIONS = {
    r"Timeouts\.(call|phases\['\w+'\]) or call ctx\.progress\(\)": "--timeout",
    r"Timeouts\.deadlock; math\.inf": "--deadlock; inf",
    r"Timeouts\.stall": "--stall",
    r"in to_dict\(\)": "in the JSON report",
    r"share_gpus=True": "--share-gpus",
    r'device="cpu"': "--device cpu",
}


def complain(text: str) -> None:
    say(f"coordinator: {text}")


def report(error: GroupError) -> None:
    """Print it, with the command's options in place of the library's settings."""
    if error.kind is FailureKind.ABORTED and not error.to_dict().get("evidence"):
        return  # By a signal, which has been announced.
    text = str(error)
    for setting, option in _OPTIONS.items():
        text = re.sub(setting, option, text)
    complain(text)


def exit_now(status: int) -> None:
    """Exit without waiting. Each host's keeper sees us go, and kills what we started."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with log.ignoring("flush the output", OSError, RuntimeError):
            stream.flush()
    finish(limit=_HASTY_PATIENCE / 4)
    os._exit(status)


def flush_output(status: int) -> int:
    """Writes what is left. Returns the exit status, which is no success if output was lost."""
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)  # Ends the wait.
    whole = finish(_HASTY_PATIENCE) if status > 128 else finish()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # The exit flushes again.
            # A reader that left early, such as `head`, does not change the status.
            if not status and not isinstance(error, BrokenPipeError):
                complain(f"can't write the output: {error.strerror}")
                whole = False
    return status or (0 if whole else FAILED)


def stop_signals() -> list[int]:
    """Those that ask a command to stop in good order. Under `nohup`, a hang-up does not."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def until_signalled(work: Coroutine[Any, Any, int]) -> int:
    """The status that `work` returns; or, if a signal cancels it, 128 plus the signal's number."""
    import asyncio

    async def watch() -> int:
        task = asyncio.create_task(work)
        received: list[int] = []

        def stop(number: int) -> None:
            if not received:
                task.cancel()
                complain(f"{signal_name(number)}: stopping the ranks")
            elif number == signal.SIGINT:
                exit_now(INTERRUPTED)
            received.append(number)

        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([task])
        return 128 + received[0] if task.cancelled() else task.result()

    return asyncio.run(watch())
