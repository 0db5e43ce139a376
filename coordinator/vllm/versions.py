"""Which vLLM the executor is tested with. Its interface changes with most releases."""

import importlib

_TESTED = ("0.35", "0.36")
TESTED = " or ".join(_TESTED)


def untested_version() -> str | None:
    """That of the installed vLLM, unless it is one that we test with."""
    version = str(importlib.import_module("vllm").__version__)
    return None if ".".join(version.split("+")[0].split(".")[:2]) in _TESTED else version
