"""`--numa-bind`. vLLM starts its own workers under numactl, which a forked rank can't be."""

import ctypes
import os
from typing import Any

from vllm.utils import numa_utils
from vllm.utils.cpu_resource_utils import parse_id_list


def bind(parallel: Any, local_rank: int) -> None:
    """This thread, and those that it goes on to start, to the CPUs and memory near its GPU."""
    asked = numa_utils._get_numactl_worker_args(parallel, local_rank)
    choice = dict(argument.split("=") for argument in asked.split())
    if (libnuma := numa_utils.get_libnuma()) is None:
        raise RuntimeError("--numa-bind needs libnuma, which is not installed")
    if cpus := choice.get("--physcpubind"):
        os.sched_setaffinity(0, parse_id_list(cpus))
    elif libnuma.numa_run_on_node(int(choice["--cpunodebind"])):
        raise RuntimeError(f"--numa-bind: this rank may not run on node {choice['--cpunodebind']}")
    libnuma.numa_parse_nodestring.restype = ctypes.c_void_p
    if (node := choice.get("--membind")) and (mask := libnuma.numa_parse_nodestring(node.encode())):
        libnuma.numa_set_membind(ctypes.c_void_p(mask))
