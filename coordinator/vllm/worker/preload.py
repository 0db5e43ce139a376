"""What the template imports first. Plugins change what vLLM's worker modules go on to import."""

from vllm.plugins import load_general_plugins

from . import runner  # noqa: F401

load_general_plugins()
