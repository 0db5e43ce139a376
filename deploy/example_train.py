"""A script as one would write it for torchrun. Put your own in its place."""

import os

import torch
import torch.distributed as dist

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
total = torch.ones(1, device=device)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} is one of {total.item():g}")
dist.destroy_process_group()
