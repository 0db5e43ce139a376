"""What a Slurm step supplies where the options of `coordinator run` are silent."""

import os

from ...launchers.hosts import slurm
from ...launchers.hosts.slurm import SlurmStep
from ...model.errors import SpecError
from ...system.addresses import is_loopback, parse_address
from .sizes import count_nodes
from .torchrun import TorchrunOptions


def _named_host(options: TorchrunOptions) -> str | None:
    for name in ("--rdzv-endpoint", "--master-addr"):
        if text := options.values.get(name):
            return parse_address(name, text).host
    return None


def read_step(nnodes: str | None, options: TorchrunOptions) -> tuple[str | None, SlurmStep | None]:
    """`--nnodes`, and the step if its tasks are this job's nodes and nothing says where they meet.

    Where the options name an address, the step gives only the nodes' count and numbers.
    """
    step, host = slurm.current_step(), _named_host(options)
    # A command that a rank or a terminal has started is not the step's task.
    is_nested = "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_PTY_PORT" in os.environ
    if step is None or step.tasks == 1 or is_nested or "--standalone" in options.values:
        return nnodes, None
    size = len(step.nodes)
    if nnodes is None and host and is_loopback(host):
        return nnodes, None
    if nnodes is None and step.tasks != size:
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
