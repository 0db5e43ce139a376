"""Chooses the folder in which a node's ranks work.

A runtime environment's `working_dir` is a copy that Ray deletes, and it lacks what git ignores.
Under `uv run`, `ray.init` adds one unasked, for uv to build the workers' environment from. Ranks
then work in the caller's own folder wherever their node has it.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ray

from ..agents import current_directory

#: Whether the user asked for the runtime environment's `working_dir`.
Asked = Literal["yes", "no", "unknown"]
_UV_RUN = re.compile(r"(^|/)uv'? run ")


class Workdir(NamedTuple):
    cwd: str | None
    path: tuple[str, ...]
    environ: dict[str, str]
    #: `cwd` is a copy of the caller's folder that the user never asked for.
    in_unasked_copy: bool


def was_asked_for(launchers: Mapping[str, Any] | None, *, we_connected: bool) -> Asked:
    """Runs in the caller. Ray does not record where a job's `working_dir` came from."""
    executable = ray.get_runtime_context().runtime_env.get("py_executable") or ""
    if (launchers or {}).get("working_dir") or not _UV_RUN.search(executable):
        return "yes"
    return "no" if we_connected else "unknown"


def choose_workdir(callers: str | None, asked: Asked) -> Workdir:
    """Runs in our actor, whose own folder is the `working_dir` if there is one."""
    own, path, environ = current_directory(), tuple(sys.path), dict(os.environ)
    copy = own if ray.get_runtime_context().runtime_env.get("working_dir") else None
    if not (callers and os.path.isdir(callers) and os.access(callers, os.X_OK)):
        return Workdir(own, path, environ, bool(copy) and asked != "yes")
    if copy:
        if asked == "yes" or (asked == "unknown" and not _looks_copied(copy, callers)):
            return Workdir(own, path, environ, asked != "yes")
        # A module that came from the copy would look for its data there, and write beside it.
        path = tuple(_originals_first(path, copy, callers))
        entries = tuple(environ.get("PYTHONPATH", copy).split(os.pathsep))
        environ["PYTHONPATH"] = os.pathsep.join(_originals_first(entries, copy, callers))
    return Workdir(callers, path, {**environ, "PWD": callers}, False)


def _looks_copied(copy: str, original: str) -> bool:
    """Not if the user named another folder. Some files may have gone since, or be uv's own."""
    names = [name for name in os.listdir(copy) if not name.startswith((".", "__pycache__"))]
    return 2 * sum(os.path.lexists(Path(original, name)) for name in names) >= len(names)


def _originals_first(entries: tuple[str, ...], copy: str, original: str) -> Iterator[str]:
    """The environment that uv has built inside the copy stays as it is."""
    for entry in entries:
        if entry.startswith("/"):
            real = Path(entry).resolve()
            if real.is_relative_to(copy) and not real.is_relative_to(Path(sys.prefix).resolve()):
                yield str(original / real.relative_to(copy))
        yield entry
