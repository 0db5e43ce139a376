"""vLLM's CPU worker, with faults on rank 1 and stand-ins for what only its GPU worker does."""

import os
import signal
import threading
import time
from pathlib import Path

from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from coordinator.vllm.worker.shared_memory import HostLock


class Faulty(CPUWorker):
    """The variable FAULT, or a call of `arm`, gives the fault as "method:kind"."""

    fault = os.environ.get("FAULT", "")

    def arm(self, fault):
        self.fault = fault

    def _strike(self, method):
        """Whether to skip the method."""
        at, _, kind = self.fault.partition(":")
        if self.rank != 1 or at != method:
            return False
        self.fault = ""
        Path(os.environ["FAULT_TIME"]).write_text(str(time.time()))
        if kind == "raise":
            raise ValueError(f"a planted fault in {method}")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "hang":
            threading.Event().wait()
        if kind == "compute":
            end = time.monotonic() + float(os.environ["FAULT_SECONDS"])
            while time.monotonic() < end:
                pass
        return kind == "skip"

    def init_device(self):
        self._strike("init_device")
        if self.fault.startswith("join_shm"):  # Each rank has made its segment by then.
            import torch

            join = torch.ops._C.join_shm_manager
            torch.ops._C.join_shm_manager = lambda *a: self._strike("join_shm") or join(*a)
        super().init_device()

    def load_model(self, **options):
        self._strike("load_model")
        super().load_model(**options)

    def compile_or_warm_up_model(self):
        self._strike("compile_or_warm_up_model")
        return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output):
        if not (scheduler_output.total_num_scheduled_tokens and self._strike("execute_model")):
            return super().execute_model(scheduler_output)

    def fail_on(self, rank):
        if self.rank == rank:
            raise KeyError("no such adapter")

    def nap(self, seconds):
        time.sleep(float(seconds))

    def count_under_the_lock(self, path):
        lock = HostLock()
        for _ in range(500):
            with lock:
                Path(path).write_text(str(int(Path(path).read_text()) + 1))

    def facts(self):
        return {"pid": os.getpid(), "cpus": sorted(os.sched_getaffinity(0))}


class ThroughCustomOps(Faulty):
    """Its collectives pass through `torch.ops.vllm`, as a GPU's do."""

    def init_device(self):
        super().init_device()
        group = get_tp_group()
        in_place, group.use_custom_op_call = group.device_communicator.all_reduce, True
        group.device_communicator.all_reduce = lambda tensor: in_place(tensor.clone())


class LateOutput(AsyncModelRunnerOutput):
    def __init__(self, worker, output):
        self._worker, self._output, self._steps = worker, output, worker.steps

    def get_output(self):
        """Holds the output back until the next step has begun, if one does."""
        worker = self._worker
        with worker.stepped:
            worker.overlapped += worker.stepped.wait_for(lambda: worker.steps > self._steps, 2)
        if worker.fault == "get_output:raise":
            raise ValueError("a planted fault in get_output")
        return self._output

    def get_kv_connector_output(self):
        return None


class Overlapping(Faulty):
    """Returns its output as a GPU's worker does under async scheduling."""

    steps = overlapped = 0
    stepped = threading.Condition()

    def execute_model(self, scheduler_output):
        with self.stepped:
            self.steps += 1
            self.stepped.notify_all()
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        return LateOutput(self, super().sample_tokens(grammar_output))

    def count_overlapped(self):
        return self.overlapped


class Polling(Faulty):
    """Asks to be polled between calls, as with a KV transfer under way."""

    wanted = 0

    def want_polls(self, count):
        self.wanted = count

    def polls_left(self):
        return self.wanted

    def next_kv_transfer_poll_time(self):
        return time.monotonic() + 0.001 if self.wanted else None

    def poll_kv_transfers(self):
        assert threading.current_thread() is threading.main_thread()
        self._strike("poll_kv_transfers")
        self.wanted -= 1
