"""`--numa-binding`: keeps a rank on the CPUs near its GPU. torch chooses them, as for torchrun."""

import contextlib
import os
import subprocess
import sys

from ...model.text import printable, shorten
from ...system import procfs
from ..context import RankContext

MODES = ("node", "socket", "exclusive", "core-complex")
#: In a process of its own, since it starts CUDA, which the script may want to set up first.
_CHOOSE = """
import sys, torch
from torch.numa import binding
torch.cuda.device_count() or sys.exit("torch sees no GPU")
options = binding.NumaOptions(binding.AffinityMode(sys.argv[1]))
cpus = binding._get_logical_cpus_to_bind_to(gpu_index=int(sys.argv[2]), numa_options=options)
print("\\n", *cpus or sys.exit("the job may use no CPU near that GPU"))
"""
_LIMIT = 300


def bind(ctx: RankContext, mode: str, gpu: int) -> None:
    """A rank that can't be bound says so, and runs unbound."""
    command = [sys.executable, "-P", "-c", _CHOOSE, mode, str(gpu)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_LIMIT
        )
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", f"torch took over {_LIMIT} s to choose")
    if done.returncode:
        reason = printable(shorten(done.stderr.strip().rpartition("\n")[2], 200))
        ctx._probe.tell(f"--numa-binding has no effect ({reason})", "so the ranks run on any CPU")
        return
    cpus = set(map(int, done.stdout.splitlines()[-1].split()))
    for thread in procfs.own_threads():
        with contextlib.suppress(ProcessLookupError):  # It has ended.
            os.sched_setaffinity(thread, cpus)
