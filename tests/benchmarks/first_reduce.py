"""One program for three launchers: all-reduce, print rank 0's pid, and raise there on SIGUSR1."""

import os
import signal
import sys
import tempfile
import time


def work(_=None):
    import torch
    import torch.distributed as dist

    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        print("reduced", os.getpid(), flush=True)
        time.sleep(600)
    dist.all_reduce(torch.ones(1))


def join_and_work(rank=-1, size=-1, method=None):
    import torch.distributed as dist

    dist.init_process_group("gloo", method, rank=rank, world_size=size)
    work()


if __name__ == "__main__":
    tool, size = sys.argv[1], int(sys.argv[2])
    if tool == "ours":
        import coordinator

        with coordinator.start_blocking(coordinator.GroupSpec(size)) as group:
            group.call(work)
    elif tool == "spawn":
        import torch.multiprocessing as mp

        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(join_and_work, (size, f"file://{folder}/store"), size)
    else:
        join_and_work()
