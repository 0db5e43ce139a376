"""What a Slurm step supplies where the options of `coordinator run` are silent."""

import os

from ...launchers.hosts import slurm
from ...launchers.hosts.slurm import SlurmStep
from ...model.errors import SpecError
from ...system import procfs
from ...system.addresses import is_loopback, parse_address
from .sizes import count_nodes
from .torchrun import TorchrunOptions


def _named_host(options: TorchrunOptions) -> str | None:
    for name in ("--rdzv-endpoint", "--master-addr"):
        if text := options.values.get(name):
            return parse_address(name, text).host
    return None


def _is_nested() -> bool:
    """Whether a terminal's user or a rank has started this command, on one node of the step.

    A job that is submitted from there inherits the same variables, so they alone don't tell.
    """
    if "SLURM_PTY_PORT" in os.environ and procfs.stat_fields(os.getpid())[4] != "0":
        return True  # It has a controlling terminal.
    run_id, task = os.environ.get("TORCHELASTIC_RUN_ID"), os.environ.get("SLURM_TASK_PID")
    inherited = procfs.read(f"/proc/{task}/environ").split("\0")
    return run_id is not None and f"TORCHELASTIC_RUN_ID={run_id}" not in inherited


def read_step(nnodes: str | None, options: TorchrunOptions) -> tuple[str | None, SlurmStep | None]:
    """`--nnodes`, and the step if its tasks are this job's nodes and nothing says where they meet.

    Where the options name an address, the step gives only the nodes' count and numbers.
    """
    step = slurm.current_step()
    if step is None or step.tasks == 1 or "--standalone" in options.values or _is_nested():
        return nnodes, None
    size, host = len(step.nodes), _named_host(options)
    if nnodes is None and host and is_loopback(host):
        return nnodes, None
    meets_here = nnodes is None or (not host and count_nodes(nnodes)[1] > 1)
    if meets_here and step.tasks != size:
        raise SpecError(
            f"this Slurm step has {step.tasks} tasks on {size} node{'s' * (size > 1)}, and each "
            "would run the whole job. Start one task on each node (srun --ntasks-per-node=1), "
            "or give --standalone for a separate job in each task"
        )
    nnodes = nnodes or str(size)
    least, most = count_nodes(nnodes)
    if most == 1 or least > size or step.tasks != size:
        return nnodes, None
    if host and most == size and options.values.get("--rdzv-backend", "static") == "static":
        options.values.setdefault("--node-rank", str(step.place))
    return nnodes, None if host else step
