"""Real gloo teams without the coordinator, forked from one server that has imported torch."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import cloudpickle

from tests.support import show_gpus

LIMIT = 60
#: `torch.testing.assert_close` imports DTensor, which would take each member a second.
PRELOAD = ("coordinator.allreduce.negotiation", "torch.distributed.tensor", "hypothesis", "pytest")


class Teams:
    """`size` processes. `run(body)` gives each one's `body(team)`, or its exception."""

    def __init__(self, size, device="cpu"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*PRELOAD, __name__])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, f"{self._folder.name}/store", device)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def attempt(self, body, **changes):
        """`changes` replace fields of the team."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((body, changes)))
        results = []
        for rank, pipe in enumerate(self._pipes):
            assert pipe.poll(LIMIT), f"rank {rank} hangs"
            results.append(cloudpickle.loads(pipe.recv_bytes()))
        return results

    def run(self, body, **changes):
        results = self.attempt(body, **changes)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            process.close()
            pipe.close()
        self._folder.cleanup()


def _serve(pipe, rank, size, path, device):
    import dataclasses
    import warnings

    import torch
    import torch.distributed as dist

    from coordinator.allreduce.team import Team

    warnings.simplefilter("error")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":  # With too few GPUs, the members share them.
        show_gpus(os.environ)
        turn, index = divmod(rank, torch.cuda.device_count())
        os.environ.update(NCCL_HOSTID=f"turn{turn}", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
        device = f"cuda:{index}"
    device = torch.device(device)
    options = {"init_method": f"file://{path}", "rank": rank, "world_size": size}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=timedelta(seconds=LIMIT), **options)
        cpu_group = dist.new_group(backend="gloo")
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=LIMIT), **options)
        cpu_group = dist.group.WORLD
    # Global ranks differ from indices, so that a test notices when they are confused.
    ranks = tuple(range(10, 10 + size))
    team = Team("tp", rank, ranks, (0,) * size, dist.group.WORLD, cpu_group, device, LIMIT)
    while True:
        try:
            body, changes = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = cloudpickle.dumps(body(dataclasses.replace(team, **changes)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = cloudpickle.dumps(error)
        pipe.send_bytes(reply)
