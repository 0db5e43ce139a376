"""Which of the ranks' streams are printed and which are saved, in torchrun's layout."""

import os
import re
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from ...control.engine.printer import OutputPrinter
from ...model.errors import SpecError
from ...model.text import printable
from ...protocol.messages import Output
from ..exiting import complain
from .sizes import read_count
from .torchrun import TorchrunOptions

_BITS = {"stdout": 1, "stderr": 2}
#: torchrun's numbers for streams, by local rank. The one at None is for all.
_Streams = Mapping[int | None, int]


@dataclass(frozen=True)
class LogSettings:
    #: This command's own, inside `--log-dir`.
    folder: Path | None = None
    redirects: _Streams = field(default_factory=dict)
    tee: _Streams = field(default_factory=dict)
    #: The local ranks that are printed. Empty for all.
    shown: frozenset[int] = frozenset()
    prefix: str | None = None
    role: str = "default"

    def saves(self, local_rank: int, stream: str) -> bool:
        return _has(self.redirects, local_rank, stream) or _has(self.tee, local_rank, stream)

    def prints(self, local_rank: int, stream: str) -> bool:
        hidden = self.saves(local_rank, stream) and not _has(self.tee, local_rank, stream)
        return not hidden and (local_rank in self.shown or not self.shown)


def _has(streams: _Streams, local_rank: int, stream: str) -> bool:
    return bool(streams.get(local_rank, streams.get(None, 0)) & _BITS[stream])


def attempt_folder(folder: Path, attempt: int) -> Path:
    return folder / f"attempt_{attempt}"


def read_logs(options: TorchrunOptions, run_id: str) -> LogSettings:
    """Makes the folder, if one is needed."""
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


def _read_streams(option: str, text: str | None) -> _Streams:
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


class AttemptPrinter(OutputPrinter):
    """For this command's ranks, in one run of the script."""

    def __init__(self, settings: LogSettings, attempt: int, ranks: Sequence[int]) -> None:
        super().__init__()
        self._settings = settings
        self._local_ranks: dict[int | None, int] = {rank: at for at, rank in enumerate(ranks)}
        self.folder = settings.folder and attempt_folder(settings.folder, attempt)
        try:
            for local_rank in range(len(ranks)) if self.folder else ():
                self._make_files(local_rank)
        except OSError as error:  # The job goes on, and what can't be saved is counted.
            complain(f"can't make {printable(str(error.filename))}: {error.strerror}")

    def _file(self, local_rank: int, stream: str) -> Path:
        assert self.folder
        return self.folder / str(local_rank) / f"{stream}.log"

    def _make_files(self, local_rank: int) -> None:
        for stream in _BITS:
            (file := self._file(local_rank, stream)).parent.mkdir(parents=True, exist_ok=True)
            if self._settings.saves(local_rank, stream):
                file.touch()

    def label(self, rank: int | None) -> str:
        if self._settings.prefix is None or rank is None:
            return super().label(rank)
        names = {"role_name": self._settings.role, "hostname": socket.gethostname()}
        numbers = {"rank": rank, "local_rank": self._local_ranks[rank]}
        return printable(Template(self._settings.prefix).safe_substitute(names, **numbers))

    def show(self, output: Output) -> None:
        local_rank = self._local_ranks.get(output.rank)
        if local_rank is None or self._settings.prints(local_rank, output.stream):
            super().show(output)
        if (
            self.folder
            and local_rank is not None
            and self._settings.saves(local_rank, output.stream)
        ):
            self.save(output, self._file(local_rank, output.stream))
