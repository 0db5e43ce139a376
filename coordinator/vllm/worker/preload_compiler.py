"""What the template learns for `torch.compile`, which each new rank's first step would repeat.

Even an eager model compiles its embedding's mask under tensor parallelism. With a full cache, most
of that time goes into probing the CPU and hashing torch's and triton's files.
"""

import contextlib
import importlib

from vllm.platforms import current_platform

# A rank that compiles meets the same error, and reports it. None of this touches a GPU.
with contextlib.suppress(Exception):
    importlib.import_module("torch._inductor.compile_fx")
    cache = importlib.import_module("torch._inductor.codecache")
    cache.torch_key()
    cache.triton_key()
    if current_platform.is_cpu():
        importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list()
