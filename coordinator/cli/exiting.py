"""How commands end: their last messages, and the signals that stop them."""

import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..control.engine.printer import finish, say, say_dated
from ..job.exits import FAILED, HASTY_PATIENCE
from ..model.errors import FailureKind, SpecError
from ..system.processes import FORWARDED_SIGNALS

_TORCHRUN_STOPS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_NOT_FOR_US = ("SIGKILL", "SIGSTOP", "SIGCHLD")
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
    say_dated(f"coordinator: {text}")


def require_writable(report_file: Path | None) -> None:
    """Checks `--report` now, and not when the report is all that is left of a long run."""
    if report_file:
        writable = os.access(report_file if report_file.exists() else report_file.parent, os.W_OK)
        if report_file.is_dir() or not writable:
            raise SpecError(f"--report {report_file}: can't write a file there")


def flush_output(status: int) -> int:
    """Writes what is left. Returns the exit status, which is no success if output was lost."""
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)  # Ends the wait.
    outlive_warnings()
    whole = finish(HASTY_PATIENCE) if status > 128 else finish()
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
    return _heeded([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])


def read_signals(text: str | None) -> list[int]:
    """The signals of `--signals-to-handle`, and the ones that are always passed on."""
    typed = (text or _TORCHRUN_STOPS).split(",")
    names = [f"SIG{name.strip().upper().removeprefix('SIG')}" for name in typed]
    for name in names:
        if name not in signal.Signals.__members__ or name in _NOT_FOR_US:
            raise SpecError(f"--signals-to-handle: {name!r} is no signal that can be handled")
    return _heeded([*(signal.Signals[name] for name in names), *FORWARDED_SIGNALS])


def _heeded(numbers: Iterable[int]) -> list[int]:
    """These signals, less SIGHUP under `nohup`."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in numbers if not (nohup and number == signal.SIGHUP)]
