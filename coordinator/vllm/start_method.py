"""Whether the user has asked vLLM to spawn its workers, as profilers need. It needs no vLLM.

The variable alone does not tell. vLLM sets it too: on its command line, on CPUs, and where the
caller has started CUDA. None of that makes a fork from our template unsafe, which is much faster.
"""

import functools
import os
import sys

from ..system import procfs

_THEIRS = "VLLM_WORKER_MULTIPROC_METHOD"
#: Hands the answer down to an engine's process, which inherits whatever vLLM has set by then.
_ANSWER = "COORDINATOR_VLLM_SPAWN"


@functools.cache
def is_spawn_asked() -> bool:
    """Whether it was the user who set the variable. The first answer stands.

    Importing the executor asks, which the plugin does before vLLM builds its configuration.
    """
    if _ANSWER in os.environ:
        return os.environ[_ANSWER] == "1"
    if os.environ.get(_THEIRS) != "spawn":
        return False
    return not _is_vllms_command() or _was_inherited()


def hand_down() -> None:
    """Passes the answer to the processes that this one starts from now on."""
    os.environ[_ANSWER] = str(int(is_spawn_asked()))


def _is_vllms_command() -> bool:
    """Its commands set the variable before they load any plugin."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_module = spec is not None and spec.name.startswith("vllm.")
    return is_module or "vllm.entrypoints.cli.main" in sys.modules


def _was_inherited() -> bool:
    environ = procfs.read("/proc/self/environ")
    # Where it can't be read, spawning is the choice that is never wrong.
    return not environ or f"{_THEIRS}=spawn" in environ.split("\0")
