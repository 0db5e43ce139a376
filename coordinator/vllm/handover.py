"""What the process of `LLM` or the API server shares with the engine process that it starts.

It holds memory files, named after the engine, which the engine finds among its descriptors. So no
secret is in the environment or the configuration, and no file can be left behind.
"""

import contextlib
import json
import multiprocessing
import os
import zlib
from pathlib import Path
from typing import Any, Literal

from ..system import procfs
from ..system.syscalls import memfd_create

Topic = Literal["agent", "report", "status"]
#: The bytes that each engine has in a record that it keeps up to date.
_SLOT = 1 << 16


def frontend_pid() -> int | None:
    """None unless this is an engine's own process."""
    parent = multiprocessing.parent_process()
    is_engine = multiprocessing.current_process().name.startswith("EngineCore")
    return parent.pid if parent and is_engine else None


def _name(topic: Topic, engine: str) -> str:
    return f"coordinator-{topic}-{engine}"


class SharedRecord:
    """One JSON value, which either process may write; or else one for each engine."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._whole: dict[int, Any] = {}

    @classmethod
    def create(cls, topic: Topic, engine: str, closing: contextlib.ExitStack) -> "SharedRecord":
        fd = memfd_create(_name(topic, engine))
        closing.callback(os.close, fd)
        return cls(Path(f"/proc/self/fd/{fd}"))

    @classmethod
    def find(cls, topic: Topic, engine: str) -> "SharedRecord | None":
        """The record that the front end has made, if any. Called in the engine's process."""
        pid, wanted = frontend_pid(), f"/memfd:{_name(topic, engine)} (deleted)"
        for link, target in procfs.descriptors(pid) if pid else ():
            if target == wanted:
                return cls(Path(link))
        return None

    def write(self, value: object) -> None:
        """Of several engines that write, the first is read."""
        with contextlib.suppress(OSError), self._path.open("a") as file:  # Its holder has gone.
            file.write(json.dumps(value) + "\n")

    def read(self) -> Any:
        with contextlib.suppress(OSError, ValueError), self._path.open() as file:  # Not written.
            return json.loads(file.readline())
        return None

    def put(self, slot: int, value: object) -> None:
        text = json.dumps(value).encode()
        with contextlib.suppress(OSError), self._path.open("r+b") as file:  # Its holder has gone.
            os.pwrite(file.fileno(), b"%d %s\n" % (zlib.crc32(text), text), slot * _SLOT)

    def slots(self) -> dict[int, Any]:
        """What each engine has last `put`. Of one that is writing just now, the value before."""
        data = self._path.read_bytes()
        for at in range(0, len(data), _SLOT):
            check, _, text = data[at : at + _SLOT].partition(b"\n")[0].partition(b" ")
            if check == b"%d" % zlib.crc32(text):
                self._whole[at // _SLOT] = json.loads(text)
        return dict(self._whole)
