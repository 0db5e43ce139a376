"""vLLM's executor: `--distributed-executor-backend coordinator.vllm.Executor`.

It loads on first use, since vLLM imports this package's plugin whichever executor it runs.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .executor import Executor

__all__ = ["Executor"]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name != "Executor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .loading import load_executor

        value = globals()[name] = load_executor()
        return value
