"""The fault of deadlock_plain_ray.py under the coordinator: the worker's own exception, at once.

The caller is still rank 0, and rank 1 still raises just before `init_process_group`.
"""

import ray
import torch

import coordinator
from coordinator import GroupSpec, Phase


def pick_device(ctx):
    if ctx.rank == 1:
        torch.cuda.set_device(99)  # No such device.


ray.init()
try:
    coordinator.start_blocking(
        GroupSpec(2, device="cpu", driver_rank=0),
        phases=[Phase("pick_device", pick_device, before="process_group")],
        launcher=coordinator.Ray(),
    ).close()
except coordinator.GroupError as error:
    print(error)
    print(f"ranks: {error.ranks}")
    print(f"cause: {error.__cause__!r}")
