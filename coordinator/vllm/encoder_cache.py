"""Makes vLLM's CPU encoder-cache connector wait for every rank's report of a load.

It expects one report from any executor but `mp`, and ours passes on them all. The first would free
an entry that the other ranks are still reading.
"""

import functools
from typing import Any


@functools.cache
def expect_all_reports(ours: type) -> None:
    """In the engine's process, before its scheduler is built. Other executors behave as before."""
    from vllm.distributed.ec_transfer.ec_connector.cpu.scheduler import ECCPUScheduler
    from vllm.v1.executor.abstract import Executor

    construct = ECCPUScheduler.__init__

    @functools.wraps(construct)
    def construct_for_all(scheduler: Any, vllm_config: Any) -> None:
        construct(scheduler, vllm_config)
        if issubclass(Executor.get_class(vllm_config), ours):
            parallel = vllm_config.parallel_config
            first_stage = parallel.world_size // parallel.pipeline_parallel_size
            scheduler._expected_load_reports = first_stage

    ECCPUScheduler.__init__ = construct_for_all
