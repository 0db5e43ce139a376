"""Which of the ranks' streams are printed and which are saved, in torchrun's layout."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from ..control.engine.printer import OutputPrinter
from ..model.text import printable
from ..protocol.messages import Output

_BITS = {"stdout": 1, "stderr": 2}
#: torchrun's numbers for streams, by local rank. The one at None is for all.
Streams = Mapping[int | None, int]


@dataclass(frozen=True)
class LogSettings:
    #: This command's own, inside `--log-dir`.
    folder: Path | None = None
    redirects: Streams = field(default_factory=dict)
    tee: Streams = field(default_factory=dict)
    #: The local ranks that are printed. Empty for all.
    shown: frozenset[int] = frozenset()
    prefix: str | None = None
    role: str = "default"

    def saves(self, local_rank: int, stream: str) -> bool:
        return _has(self.redirects, local_rank, stream) or _has(self.tee, local_rank, stream)

    def prints(self, local_rank: int, stream: str) -> bool:
        hidden = self.saves(local_rank, stream) and not _has(self.tee, local_rank, stream)
        return not hidden and (local_rank in self.shown or not self.shown)


def _has(streams: Streams, local_rank: int, stream: str) -> bool:
    return bool(streams.get(local_rank, streams.get(None, 0)) & _BITS[stream])


def attempt_folder(folder: Path, attempt: int) -> Path:
    return folder / f"attempt_{attempt}"


class AttemptPrinter(OutputPrinter):
    """Prints and saves the output of this command's ranks, in one run of the script."""

    def __init__(
        self, settings: LogSettings, attempt: int, ranks: Sequence[int], warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._settings = settings
        self._local_ranks: dict[int | None, int] = {rank: at for at, rank in enumerate(ranks)}
        self.folder = settings.folder and attempt_folder(settings.folder, attempt)
        try:
            for local_rank in range(len(ranks)) if self.folder else ():
                self._make_files(local_rank)
        except OSError as error:  # The job goes on, and what can't be saved is counted.
            warn(f"can't make {printable(str(error.filename))}: {error.strerror}")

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
        local_rank, stream = self._local_ranks.get(output.rank), output.stream
        if local_rank is None or self._settings.prints(local_rank, stream):
            super().show(output)
        if local_rank is not None and self.folder and self._settings.saves(local_rank, stream):
            self.save(output, self._file(local_rank, stream))
