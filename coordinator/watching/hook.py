"""Turns the watch on in a process. Nothing more happens until it begins `init_process_group`.

Launchers, loader workers and helpers import torch too, and never get that far.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..model.errors import SpecError
from ..probe import patches, torch_private
from ..probe.patches import Function
from ..system import procfs
from .settings import VARIABLE, WatchSettings, from_variables, stall_seconds
from .stderr import say

if TYPE_CHECKING:
    from .rank.joining import Joiner

_C10D = "torch.distributed.distributed_c10d"
#: The variables in which launchers give a rank its number.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_settings: WatchSettings | None = None


def watch(
    *,
    kill: bool | None = None,
    stall: float | str | None = None,
    report: str | os.PathLike[str] | None = None,
) -> None:
    """Watch the job that this process is a rank of. Call it before `init_process_group`.

    Every rank must call it. A failure is reported once, on one rank's stderr, and saved as JSON
    in the file `report`. Ranks that wait for `stall` seconds while no operation completes count as
    a failure. With `kill`, such a stall or a proven deadlock also ends the job. What is not given
    is as `coordinator watch` or its variables have set it, and otherwise off.
    """
    settings = WatchSettings()
    with contextlib.suppress(SpecError):  # The import of torch says so.
        settings = from_variables(os.environ) or settings
    settings = settings._replace(
        kill=settings.kill if kill is None else bool(kill),
        stall=settings.stall if stall is None else stall_seconds("stall", stall),
        report=settings.report if report is None else os.path.abspath(report),
    )
    import torch  # noqa: F401

    if torch_private.default_group() is not None and _settings is None:
        say("this process is not watched: call coordinator.watch() before init_process_group")
    with _harmless():
        _install(settings)


def watch_by_variable() -> None:
    try:
        settings = from_variables(os.environ)
    except SpecError as error:
        if _is_first_to_notice():
            say(f"{error}; the job runs unwatched")
        return
    if settings:
        _install(settings)


def _is_first_to_notice() -> bool:
    """Whether this process should speak of a bad value, which all of the job's have inherited."""
    if next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0") != "0":
        return False
    setting = f"{VARIABLE}={os.environ[VARIABLE]}"
    return not any(
        setting in procfs.read(f"/proc/{pid}/environ").split("\0")
        and "libtorch" in procfs.read(f"/proc/{pid}/maps")
        for pid in procfs.ancestors(os.getppid())
    )


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"this process is not watched: {type(error).__name__}: {error}")


def _install(settings: WatchSettings) -> None:
    global _settings
    is_installed, _settings = _settings is not None, settings
    if is_installed or _C10D not in sys.modules:  # Some builds of torch have no such module.
        return
    if sys.platform != "linux":
        raise OSError(f"rank-coordinator needs Linux, not {sys.platform}")
    with contextlib.ExitStack() as undo:
        patches.wrap(f"{_C10D}.rendezvous", _before_the_rendezvous, undo)
        _hook_the_world(undo)
        undo.pop_all()


def _hook_the_world(undo: contextlib.ExitStack) -> None:
    patches.wrap(f"{_C10D}._new_process_group_helper", _before_the_world, undo)


@functools.cache
def _joiner() -> "Joiner":
    from .rank.joining import Joiner

    return Joiner(_hook_the_world)


def _is_in_init(depth: int) -> bool:
    """Whether torch is making the default group. Trainers call the same functions for others."""
    frame: Any = sys._getframe(depth + 1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("coordinator."):
        frame = frame.f_back
    return torch_private.default_group() is None and frame.f_code.co_name == "init_process_group"


def _before_the_rendezvous(rendezvous: Function) -> Function:
    def meet(url: Any, rank: Any = -1, world_size: Any = -1, **options: Any) -> Any:
        if _settings and _is_in_init(1):
            with _harmless():
                _joiner().at_url(url, rank, world_size, _settings)
        return rendezvous(url, rank, world_size, **options)

    return meet


def _before_the_world(make: Function) -> Function:
    def make_group(*args: Any, **kwargs: Any) -> Any:
        then = make
        if _settings and _is_in_init(1):
            with _harmless():
                then = _joiner().at_store(make, args, kwargs, _settings)
        return then(*args, **kwargs)

    return make_group
