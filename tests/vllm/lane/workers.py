"""vLLM's CPU worker, with faults on one rank and stand-ins for what only its GPU worker does."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from coordinator.vllm.worker.shared_memory import HostLock
from tests.vllm.lane import POISON


class Faulty(CPUWorker):
    """The variable FAULT, or a call of `arm`, gives the fault as "method:kind"."""

    fault, faulty_rank = os.environ.get("FAULT", ""), 1
    only_decoding = False

    def arm(self, fault, rank=1):
        self.fault, self.faulty_rank = fault, int(rank)

    def _disarm(self):
        self.fault = ""

    def _strike(self, method):
        """The kind of a fault that is left to the method, if there is one."""
        at, _, kind = self.fault.partition(":")
        if self.rank != self.faulty_rank or at != method:
            return None
        self._disarm()
        Path(os.environ["FAULT_TIME"]).write_text(str(time.time()))
        if kind == "raise":
            raise ValueError(f"a planted fault in {method}")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        if kind == "hang":
            threading.Event().wait()
        if kind == "compute":
            end = time.monotonic() + float(os.environ["FAULT_SECONDS"])
            while time.monotonic() < end:
                pass
        return kind if kind in ("skip", "repeat", "dummy") else None

    def init_device(self):
        self._strike("init_device")
        if self.fault.startswith("join_shm"):  # Each rank has made its segment by then.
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
        has_tokens = scheduler_output.total_num_scheduled_tokens
        if self.only_decoding and scheduler_output.scheduled_new_reqs:
            return super().execute_model(scheduler_output)
        kind = self._strike("execute_model" if has_tokens else "empty_step")
        if kind == "repeat":
            super().execute_model(scheduler_output)
        if kind == "dummy":
            self.model_runner._dummy_run(has_tokens)
        if has_tokens and self._strike("forward"):
            self._skip_next_forward()
        return None if kind == "skip" else super().execute_model(scheduler_output)

    def _skip_next_forward(self):
        """Inside the model runner, where only the collectives that are left out show it."""
        model = self.model_runner.model

        def forward(positions, **_):
            del model.forward
            return torch.zeros(len(positions), self.model_config.get_hidden_size())

        model.forward = forward

    def sample_tokens(self, grammar_output):
        return None if self._strike("sample_tokens") else super().sample_tokens(grammar_output)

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

    def shutdown(self):
        self._strike("shutdown")
        super().shutdown()


class SaysLocalRank(Faulty):
    """Logs the variable as torch would find it, when vLLM makes its groups."""

    def init_device(self):
        engine = self.parallel_config.data_parallel_index
        print(f"engine {engine} has LOCAL_RANK={os.environ['LOCAL_RANK']}")
        super().init_device()


class Silent(Faulty):
    """Its faults spare the steps that add a request, without which a rank soon raises KeyError."""

    only_decoding = True


class Planned(Faulty):
    """Takes its faults from `Sandbox.plan`, since a call of `arm` would rule out a restart.

    A request with the token `POISON` kills rank 1 once it has been answered with two tokens.
    """

    _passed, _poisoned, adapters, pinned = 0, None, frozenset(), frozenset()

    def _disarm(self):
        self._planned.unlink()
        self.fault, self._passed = "", 0

    def _strike(self, method):
        self._planned = min(Path(os.environ["FAULT_PLAN"]).glob("*.json"), default=None)
        try:
            self.fault, self.faulty_rank, after = json.loads(self._planned.read_text())
        except (AttributeError, FileNotFoundError):  # There is none, or another rank has had it.
            return None
        self._passed += self.fault.startswith(f"{method}:") and self.rank == self.faulty_rank
        return super()._strike(method) if self._passed > after else None

    def execute_model(self, scheduler_output):
        for request in scheduler_output.scheduled_new_reqs:
            if POISON in request.prompt_token_ids:
                self._poisoned = request.req_id
        cached = scheduler_output.scheduled_cached_reqs
        outputs = dict(zip(cached.req_ids, cached.num_output_tokens, strict=True))
        if self.rank == 1 and outputs.get(self._poisoned, 0) >= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().execute_model(scheduler_output)

    # The CPU build has no kernels for adapters.
    def add_lora(self, request):
        self.adapters |= {request.lora_int_id}
        return True

    def remove_lora(self, id):
        self.adapters -= {id}
        return True

    def pin_lora(self, id):
        self.pinned |= {id}
        return True

    def list_loras(self):
        return set(self.adapters)

    def facts(self):
        return super().facts() | {"adapters": sorted(self.adapters), "pinned": sorted(self.pinned)}

    def halve_weights(self):
        for parameter in self.get_model().parameters():
            parameter.data /= 2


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
