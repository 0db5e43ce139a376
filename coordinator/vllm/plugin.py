"""Lets the executor be named by its path with pipeline parallelism, as a command line must.

vLLM looks for `supports_pp` on the argument as it was given. It loads this plugin in each of its
processes wherever the package is installed, so with another executor it imports nothing, reads no
variable and passes the one call that it wraps straight on.
"""

import functools
import sys
from typing import Any

PATH = "coordinator.vllm.Executor"


def register() -> None:
    # A process that has not imported the engine's arguments is a worker, which checks none.
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if (check := getattr(arguments, "_check_feature_supported", None)) is None:
        return

    @functools.wraps(check)
    def check_with_class(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_executor_backend != PATH:
            return check(self, *args, **kwargs)
        from . import Executor

        self.distributed_executor_backend = Executor
        try:
            return check(self, *args, **kwargs)
        finally:
            self.distributed_executor_backend = PATH

    arguments._check_feature_supported = check_with_class
