"""`coordinator run`: a torchrun script on a group of ours."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...job.before_torch import prepares_for_torch
from ...job.run import run_alone, run_on_nodes
from ...job.script import Script
from ...job.task import Job, NodeTask
from ...launchers.local import Local
from ...launchers.ray.launchers import Ray
from ...model.durations import option_seconds
from ...model.errors import SpecError
from ...model.spec import GroupSpec, Timeouts, check_choice, check_count, check_seconds
from ...model.text import printable
from ...rank.script import numa
from ...system import log
from ...system.overrides import search_first
from ..exiting import complain, read_signals
from .display import CommandDisplay
from .logs import read_logs
from .rendezvous import check_alone, read_master_port, read_rendezvous
from .sizes import count_nodes, count_ranks
from .slurm import read_step
from .torchrun import TorchrunOptions

#: These describe the group, and so can't differ between its nodes.
_JOB_WIDE = (
    *("max_restarts", "timeout", "deadlock", "stall", "grace"),
    *("device", "share_gpus", "interface", "no_record", "all_reduce"),
)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The command's own, as typed."""

    script: str
    args: Sequence[str] | None
    module: bool
    ranks: int | None
    nproc_per_node: str | None
    nnodes: str | None
    token_file: str | None
    ray: str | None
    device: str | None
    share_gpus: bool
    interface: str | None
    env: Sequence[str] | None
    max_restarts: int
    timeout: str
    deadlock: str | None
    stall: str
    grace: str
    report: str | None
    no_record: bool
    all_reduce: str
    preload: Sequence[str] | None


def read_and_run(ours: RunOptions, theirs: TorchrunOptions) -> int:
    """Runs the job that the options describe, and returns its exit status."""
    _switch_interpreter()
    try:
        return _run(ours, theirs)
    except SpecError as error:
        raise theirs.explain(error) from None


def _run(ours: RunOptions, theirs: TorchrunOptions) -> int:
    on_ray, preload = ours.ray is not None, tuple(ours.preload or ())
    nnodes, step = (ours.nnodes, None) if on_ray else read_step(ours.nnodes, theirs)
    sizes, run_id = count_nodes(nnodes or "1"), theirs.take("--rdzv-id")
    rendezvous = None
    if sizes[1] > 1 and not on_ray:
        token_file = Path(ours.token_file) if ours.token_file else None
        rendezvous = read_rendezvous(theirs, sizes, run_id, token_file, step)
        run_id = rendezvous.job_id
    elif sizes[1] > 1 and "--nnodes" in theirs.variables:
        raise SpecError("with --ray, each node would start the whole job; --nnodes must be typed")
    else:
        nodes_typed = ours.nnodes is not None and "--nnodes" not in theirs.variables
        check_alone(theirs, on_ray=on_ray, nodes_typed=nodes_typed)
        theirs.take("--standalone")
        theirs.values |= {"--token-file": ours.token_file} if ours.token_file else {}
    master_port = None if rendezvous else read_master_port(theirs)
    script = _read_script(ours, theirs, run_id)
    if script.fresh:
        preload = ()
    ranks, on_each = count_ranks(ours.ranks, ours.nproc_per_node, nnodes, on_ray=on_ray)
    job = _make_job(ours, theirs, script, ranks)
    if unused := theirs.unused():
        complain(f"{', '.join(unused)} {'have' if unused[1:] else 'has'} no effect here")
    if preload:
        search_first([script.program.folder])
    if rendezvous:
        return run_on_nodes(job, rendezvous, preload)
    if on_ray:
        return run_alone(job, Ray(ours.ray, ranks_per_node=on_each, preload=preload), master_port)
    return run_alone(job, Local(preload=preload), master_port)


def _read_script(ours: RunOptions, theirs: TorchrunOptions, run_id: str | None) -> Script:
    method, binding = theirs.take("--start-method") or "fork", theirs.take("--numa-binding")
    check_choice("--start-method", method, ("fork", "forkserver", "spawn"))
    if binding is not None:
        check_choice("--numa-binding", binding, numa.MODES)
    is_virtual = theirs.take("--virtual-local-rank") is not None
    # Every Python script runs as with --run-path, which in torchrun overrules --no-python.
    is_python = [theirs.take("--no-python"), theirs.take("--run-path")] != ["", None]
    args, reason = ours.args or (), None
    if is_python:
        script = Script.find(ours.script, args, module=ours.module, run_id=run_id)
    elif ours.module:
        raise SpecError("give --no-python or --module, not both")
    else:
        script = Script.find_command(ours.script, args, run_id=run_id)
    if not is_python:
        reason = "--no-python is given"
    elif method == "spawn":
        reason = "--start-method is spawn"
    elif is_virtual:
        reason = "--virtual-local-rank is given"
    elif place := prepares_for_torch(script.program, ours.preload or ()):
        reason = f"the script may set variables ahead of its imports ({printable(place)})"
    if reason:
        log.debug("each rank starts a new interpreter", reason=reason)
    if reason and ours.preload:
        complain(f"--preload has no effect, since {reason}")
    return replace(script, fresh=bool(reason), numa_binding=binding, virtual_local_rank=is_virtual)


def _make_job(ours: RunOptions, theirs: TorchrunOptions, script: Script, ranks: int) -> Job:
    check_count("--max-restarts", ours.max_restarts, 0, 10**9)
    check_choice("--all-reduce", ours.all_reduce, ("always", "auto", "off"))
    timeouts, env = _limits(ours), _read_variables(ours.env or ())
    if math.isfinite(timeouts.stall) and ours.no_record:
        raise SpecError("--stall needs the operation log, which --no-record turns off")
    shape: dict[str, Any] = {
        # As under torchrun, it is the script that picks a device; but Ray must reserve it.
        "device": ours.device or ("auto" if ours.ray or ours.share_gpus else "cpu"),
        "share_gpus": ours.share_gpus,
        "interface": ours.interface,
        "timeouts": timeouts,
        "record": not ours.no_record,
        "custom_all_reduce": ours.all_reduce,
    }
    spec = partial(GroupSpec, process_group="none", **shape)
    spec(world_size=ranks, env=env)  # A mistake shows now, on every node.
    signals = read_signals(theirs.take("--signals-to-handle"))
    logs = read_logs(theirs, script.run_id)
    if logs.shown and min(logs.shown) >= ranks:
        complain(f"--local-ranks-filter hides all of this node's {ranks} ranks")
    display = CommandDisplay(logs, Path(ours.report) if ours.report else None)
    settings = {f"--{name.replace('_', '-')}": getattr(ours, name) for name in _JOB_WIDE}
    task = NodeTask(script, ranks, env, logs.role, None if ours.ray else logs.folder, settings)
    return Job(task, spec, ours.max_restarts, display, signals)


def _limits(ours: RunOptions) -> Timeouts:
    chosen: dict[str, Any] = {
        "call": option_seconds("--timeout", ours.timeout),
        "stall": option_seconds("--stall", ours.stall),
        "grace": option_seconds("--grace", ours.grace),
    }
    check_seconds("--timeout", chosen["call"])
    check_seconds("--stall", chosen["stall"])
    if ours.deadlock is not None:
        chosen["deadlock"] = option_seconds("--deadlock", ours.deadlock)
    return Timeouts(**chosen)


def _read_variables(entries: Iterable[str]) -> dict[str, str]:
    """From `NAME=VALUE`, or `NAME` for the value that this process has."""
    variables = {}
    for name, given, value in (entry.partition("=") for entry in entries):
        if not given and name not in os.environ:
            raise SpecError(f"--env {name}: it is not set here; write {name}=VALUE")
        variables[name] = value if given else os.environ[name]
    return variables


def _switch_interpreter() -> None:
    """torchrun starts the script with PYTHON_EXEC. Ranks are forked, so the whole command moves."""
    python = os.environ.get("PYTHON_EXEC")
    if not python or shutil.which(python) == sys.executable:
        return
    del os.environ["PYTHON_EXEC"]
    command = [python, "-P", "-m", "coordinator"]
    try:
        subprocess.run([*command, "--version"], capture_output=True, check=True, timeout=300)
    except (OSError, subprocess.SubprocessError):
        raise SpecError(
            f"PYTHON_EXEC is {printable(python)}, which can't run `-m coordinator`. It must be "
            "Python 3.11 or newer, with rank-coordinator installed"
        ) from None
    os.execvp(python, [*command, *sys.argv[1:]])
