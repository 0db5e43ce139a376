"""What the process of `LLM` or the API server shares with the engine process that it starts.

It holds memory files, named after the engine, which the engine finds among its descriptors. So no
secret is in the environment or the configuration, and no file can be left behind.
"""

import contextlib
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any, Literal

from ..system import procfs
from ..system.syscalls import memfd_create

Topic = Literal["agent", "report"]


def frontend_pid() -> int | None:
    """None unless this is an engine's own process."""
    parent = multiprocessing.parent_process()
    is_engine = multiprocessing.current_process().name.startswith("EngineCore")
    return parent.pid if parent and is_engine else None


def _name(topic: Topic, engine: str) -> str:
    return f"coordinator-{topic}-{engine}"


class SharedRecord:
    """One JSON value, which either process may write."""

    def __init__(self, path: Path) -> None:
        self._path = path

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
