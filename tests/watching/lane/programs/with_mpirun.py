import os

import torch
import torch.distributed as dist
from common import model_and_data, save, strikes

rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=size)
model, batches = model_and_data()
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(batches):
    if strikes(rank, step):
        dist.recv(batch, 0)  # BUG
    wrapped(batch * rank).square().mean().backward()
    optimizer.step()
save(rank, model)
dist.destroy_process_group()
