"""Reads torchrun's options for logs."""

import os
import re
import tempfile
from pathlib import Path

from ...job.logs import LogSettings, Streams
from ...model.errors import SpecError
from ...model.text import printable
from ..exiting import complain
from .sizes import read_count
from .torchrun import TorchrunOptions


def read_logs(options: TorchrunOptions, run_id: str) -> LogSettings:
    """The settings that the options give. It makes their folder, if one is needed."""
    redirects, tee = (_read_streams(name, options.take(name)) for name in ("--redirects", "--tee"))
    listed = filter(None, (options.take("--local-ranks-filter") or "").split(","))
    shown = frozenset(read_count("--local-ranks-filter", each, 0) for each in listed)
    parent, folder = options.take("--log-dir"), None
    if parent != os.devnull and (parent or any([*redirects.values(), *tee.values()])):
        folder = _make_folder(parent or None, run_id)
        if not parent:
            complain(f"the ranks' logs are in {printable(str(folder))}")
    prefix, role = options.take("--log-line-prefix-template"), options.take("--role") or "default"
    return LogSettings(folder, redirects, tee, shown, prefix, role)


def _read_streams(option: str, text: str | None) -> Streams:
    if re.fullmatch("[0-3]", written := (text or "0").replace(" ", "")):
        return {None: int(written)}
    if not re.fullmatch(r"(\d{1,6}:[0-3],)+", f"{written},"):
        raise SpecError(
            f"{option} must be 1 for stdout, 2 for stderr, 3 for both or 0; or by local rank, as "
            f"in 0:1,1:3. It is {text!r}"
        )
    return {int(rank): int(bits) for rank, bits in (each.split(":") for each in written.split(","))}


def _make_folder(parent: str | None, run_id: str) -> Path:
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        name = re.sub(r"[^\w.-]", "_", run_id)[:50]
        return Path(tempfile.mkdtemp(prefix=f"{name}_", dir=parent)).absolute()
    except OSError as error:
        where = printable(parent or tempfile.gettempdir())
        raise SpecError(f"--log-dir: can't make a folder in {where}: {error.strerror}") from None
