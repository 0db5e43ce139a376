"""The deadlock, with plain Ray and torch. This program blocks for half an hour: end it with Ctrl-C.

The driver is rank 0 and waits in `init_process_group`. Rank 1 raises just before it gets there, and
its exception lies in a future that the driver would read next. See deadlock_supervised.py.
"""

import ray
import torch
import torch.distributed as dist

RENDEZVOUS = "tcp://127.0.0.1:29500"


@ray.remote
class Worker:
    def join(self, rank):
        self.rank = rank
        torch.cuda.set_device(99)  # No such device.
        dist.init_process_group("gloo", init_method=RENDEZVOUS, rank=rank, world_size=2)


ray.init(namespace="deadlock")
worker = Worker.options(name="rank-1").remote()
joined = worker.join.remote(1)
print("rank 0 enters init_process_group", flush=True)
dist.init_process_group("gloo", init_method=RENDEZVOUS, rank=0, world_size=2)
ray.get(joined)
print("never printed")
