"""A plugin for SGLang, with which rank 1 misbehaves once the file `fault` says how."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FOLDER"])


def strikes(kind):
    import torch.distributed as dist

    fault = FOLDER / "fault"
    if dist.get_rank() != 1 or not fault.exists() or fault.read_text() != kind:
        return False
    (FOLDER / "struck").write_text(str(time.time()))
    return True


def hang_until_mended(kind):
    if strikes(kind):
        while (FOLDER / "fault").exists():
            time.sleep(0.05)


def register():
    from sglang.srt.managers.scheduler import Scheduler

    run_batch, process = Scheduler.run_batch, Scheduler.process_input_requests

    def run_faulty_batch(self, *args, **kwargs):
        hang_until_mended("in a forward")
        return run_batch(self, *args, **kwargs)

    def process_faultily(self, *args, **kwargs):
        hang_until_mended("between requests")
        return process(self, *args, **kwargs)

    Scheduler.run_batch, Scheduler.process_input_requests = run_faulty_batch, process_faultily
