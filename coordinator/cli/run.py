"""`coordinator run`: a torchrun script on a group of ours."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..control.api.start import start
from ..control.api.supervisor import restart_on_failure
from ..control.engine.events import is_reminder, say_reminder
from ..control.engine.printer import say
from ..diagnosis.report.data import traceback_in
from ..launchers.base import Launcher
from ..launchers.ray.launchers import Ray
from ..model.errors import GroupError, SpecError
from ..model.spec import GroupSpec, Timeouts, check_count, check_seconds
from ..model.status import Event
from ..model.text import printable
from ..protocol.restarts import RestartPolicy
from ..service.config.durations import option_seconds
from ..service.modules import search_first
from .exiting import FAILED, complain, report, until_signalled
from .script import Script


def count_ranks(
    ranks: int | None, per_node: str | None, nnodes: str | None, *, on_ray: bool
) -> tuple[int, int | None]:
    """The ranks in all, and on each node of a cluster if the options say."""
    if ranks is not None:
        check_count("-n", ranks)
    nodes = None if nnodes is None else _nodes(nnodes)
    if not on_ray and nodes not in (None, 1):
        raise SpecError("--nnodes above 1 needs --ray ADDRESS, which starts the other hosts' ranks")
    each = None if per_node is None else _per_node(per_node, on_ray=on_ray)
    if ranks is None:
        ranks = (each or 1) * (nodes or 1)
    if nodes is None and on_ray:
        return ranks, each
    nodes = nodes or 1
    if ranks != (each or ranks // nodes) * nodes:
        raise SpecError(f"-n is {ranks}, which is not --nnodes ({nodes}) times --nproc-per-node")
    return ranks, ranks // nodes if on_ray else None


def _count(option: str, text: str) -> int:
    check_count(option, int(text) if text.isdecimal() and len(text) < 10 else text)
    return int(text)


def _nodes(text: str) -> int:
    least, *most = (_count("--nnodes", part) for part in text.split(":", 1))
    if most not in ([], [least]):
        raise SpecError(f"--nnodes must be one number, not the range {text}: a group can't grow")
    return least


def _per_node(text: str, *, on_ray: bool) -> int:
    if text not in ("auto", "cpu", "gpu"):
        return _count("--nproc-per-node", text)
    if on_ray:
        raise SpecError(f"--nproc-per-node {text} counts this host's devices; with --ray, give N")
    gpus = 0 if text == "cpu" else _count_gpus()
    if text == "gpu" and not gpus:
        raise SpecError("--nproc-per-node is gpu, but torch sees no GPU on this host")
    return gpus or len(os.sched_getaffinity(0))


def _count_gpus() -> int:
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        return int(subprocess.check_output(ask, timeout=300).split()[-1])
    except subprocess.SubprocessError as error:
        raise SpecError(f"torch could not count this host's GPUs: {error}") from None


def limits(timeout: str, deadlock: str | None, stall: str, grace: str) -> Timeouts:
    chosen: dict[str, Any] = {
        "call": option_seconds("--timeout", timeout),
        "stall": option_seconds("--stall", stall),
        "grace": option_seconds("--grace", grace),
    }
    check_seconds("--timeout", chosen["call"])
    check_seconds("--stall", chosen["stall"])
    if deadlock is not None:
        chosen["deadlock"] = option_seconds("--deadlock", deadlock)
    return Timeouts(**chosen)


def read_variables(entries: Iterable[str]) -> dict[str, str]:
    """From `NAME=VALUE`, or `NAME` for the value that this process has."""
    variables = {}
    for name, given, value in (entry.partition("=") for entry in entries):
        if not given and name not in os.environ:
            raise SpecError(f"--env {name}: it is not set here; write {name}=VALUE")
        variables[name] = value if given else os.environ[name]
    return variables


def run_script(
    script: Script,
    launcher: Launcher,
    *,
    max_restarts: int,
    env: Mapping[str, str],
    report_file: Path | None,
    **shape: Any,
) -> int:
    """`shape` has fields of `GroupSpec`. Returns the exit status."""
    check_count("--max-restarts", max_restarts, 0, 10**9)
    variables = {**env, "TORCHELASTIC_MAX_RESTARTS": str(max_restarts)}
    if math.isfinite(shape["timeouts"].stall) and not shape["record"]:
        raise SpecError("--stall needs the operation log, which --no-record turns off")
    if report_file:
        _check_writable(report_file)
    tell = partial(_tell, launcher, report_file)
    if launcher.preload:
        search_first([script.folder])

    async def attempt(restarts: int) -> None:
        if restarts:
            complain(f"restart {restarts} of {max_restarts}")
        variables["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        spec = GroupSpec(process_group="none", custom_all_reduce="off", env=variables, **shape)
        async with start(spec, launcher=launcher, on_event=tell)._explaining_aborts() as group:
            await group._run_script(script)

    async def run() -> int:
        with contextlib.suppress(GroupError):  # `_tell` has printed its report.
            async with launcher:
                await restart_on_failure(RestartPolicy(max_restarts, 0, 0, math.inf), attempt)
            return 0
        return FAILED

    return until_signalled(run())


def _check_writable(file: Path) -> None:
    """Now, and not when the report is all that is left of a long run."""
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise SpecError(f"--report {file}: can't write a file there")


def _save(error: GroupError, file: Path) -> None:
    try:
        file.write_text(json.dumps(error.to_dict(), indent=1) + "\n")
    except OSError as trouble:
        complain(f"can't write the report to {file}: {trouble.strerror}")


def _tell(launcher: Launcher, report_file: Path | None, event: Event) -> None:
    placing = event.kind == "waiting" and event.phase == "launch" and isinstance(launcher, Ray)
    if event.error is not None:  # Now, since the error is raised only after the grace.
        if trace := traceback_in(event.error.to_dict()):
            say(trace.removesuffix("\n"))
        report(event.error)
        if report_file:
            _save(event.error, report_file)
    elif is_reminder(event):
        say_reminder(event)
    elif event.kind == "notice" or placing:
        complain(printable(event.message))
