"""Keeps Lightning's own requeue on SIGUSR1 working in a Slurm job.

Lightning sets that handler only if Slurm has started each rank. It takes ours for torchrun's, which
is right in all else, so the warning would kill them with nothing saved.
"""

import contextlib
import signal
import sys
from typing import Any

from ...probe.patches import Function, replace
from ...probe.probe import Probe

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def keep_requeue(probe: Probe, undo: contextlib.ExitStack) -> None:
    """A trainer makes its process group before it sets its handlers. Call this in between."""
    for package in _PACKAGES:
        module = sys.modules.get(f"{package}.trainer.connectors.signal_connector")
        if module and (connector := getattr(module, "_SignalConnector", None)):
            replace(connector, "register_signal_handlers", _adding_requeue(module, probe), undo)


def _adding_requeue(module: Any, probe: Probe) -> Function:
    def wrapper(register: Function) -> Function:
        def register_handlers(connector: Any) -> None:
            register(connector)
            try:
                slurm = module.SLURMEnvironment
                environment = connector.trainer._accelerator_connector.cluster_environment
                is_free = signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
                if is_free and not isinstance(environment, slurm) and slurm.detect():
                    connector._register_signal(signal.SIGUSR1, connector._slurm_sigusr_handler_fn)
            except AttributeError as error:
                fact = f"Lightning is not as we expect ({error})"
                probe.tell(fact, "so under Slurm it will not save and requeue on SIGUSR1")

        return register_handlers

    return wrapper
