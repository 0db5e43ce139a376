"""How commands end: exit statuses, messages and signals."""

import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..control.engine.printer import finish, say
from ..model.errors import FailureKind
from ..system import log
from ..system.processes import FORWARDED_SIGNALS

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


def report(data: Mapping[str, Any]) -> None:
    """Print a failure's report, with the command's options in place of the library's settings."""
    if data["kind"] == FailureKind.ABORTED and not data.get("evidence"):
        return  # By a signal, which has been announced.
    text = data["text"]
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
    outlive_warnings()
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


def outlive_warnings() -> None:
    """A scheduler's warning signal ends no command. Not by SIG_IGN, which ranks would inherit."""
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda *_: None)


def stop_signals() -> list[int]:
    """Those that ask any command to stop in good order."""
    return heeded([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])


def heeded(numbers: Iterable[int]) -> list[int]:
    """Under `nohup`, a hang-up is not."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (nohup and number == signal.SIGHUP)]
