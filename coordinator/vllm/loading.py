"""Loads the executor, or says why it does not fit the installed vLLM."""

import importlib
import inspect
import logging

from ..model.errors import CoordinatorError
from .versions import TESTED, untested_version


class UnusableVllm(CoordinatorError, ImportError):
    pass


def load_executor() -> type:
    try:
        version = str(importlib.import_module("vllm").__version__)
    except ModuleNotFoundError as error:
        if error.name != "vllm":
            raise
        raise UnusableVllm(f"coordinator.vllm needs vLLM {TESTED}, and none is installed") from None
    tested = untested_version() is None
    advice = f"Install vLLM {TESTED}, or use --distributed-executor-backend mp"
    unfit = f"coordinator.vllm.Executor does not work with vLLM {version}"
    try:
        from .executor import Executor
    except (ImportError, AttributeError) as error:
        if tested:  # Its installation is broken, as the error itself says best.
            raise
        raise UnusableVllm(f"{unfit}: {error}. {advice}") from error
    if inspect.isabstract(Executor):
        missing = ", ".join(sorted(Executor.__abstractmethods__))
        raise UnusableVllm(f"{unfit}, whose executors need {missing}. {advice}")
    if not tested:
        logging.getLogger("vllm.coordinator").warning(
            "coordinator.vllm.Executor is tested with vLLM %s, and this is %s", TESTED, version
        )
    return Executor
