"""Lets the executor be named by its path with pipeline parallelism, as a command line must.

vLLM looks for `supports_pp` on the argument as it was given. It loads this plugin wherever the
package is installed, so with another executor this changes nothing.
"""

import functools
import importlib
from typing import Any

from .start_method import is_spawn_asked

PATH = "coordinator.vllm.Executor"


def register() -> None:
    is_spawn_asked()  # While the variable is still as the user left it.
    arguments = importlib.import_module("vllm.engine.arg_utils").EngineArgs
    if (check := getattr(arguments, "_check_feature_supported", None)) is None:
        return

    @functools.wraps(check)
    def check_with_class(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_executor_backend != PATH:
            return check(self, *args, **kwargs)
        self.distributed_executor_backend = importlib.import_module("coordinator.vllm").Executor
        try:
            return check(self, *args, **kwargs)
        finally:
            self.distributed_executor_backend = PATH

    arguments._check_feature_supported = check_with_class
