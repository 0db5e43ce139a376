"""The tutorial's job. It has a bug."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(rank)
shard = torch.randn([80, 80, 81][rank], 8)  # 241 samples, shared among three ranks.
batches = shard.split(16)

for batch in batches:
    optimizer.zero_grad()
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()
    optimizer.step()

dist.barrier()
print(f"rank {rank} has finished")
dist.destroy_process_group()
