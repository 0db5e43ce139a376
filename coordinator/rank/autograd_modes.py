"""Keeps a generator's autograd modes its own, although it shares its thread with other calls."""

import contextlib
from collections.abc import Iterator

import torch


class AutogradModes:
    """A generator may yield inside `torch.inference_mode()` or `torch.no_grad()`.

    Both set the thread's state, so otherwise they would reach the calls between its items, and of
    two such generators the first to end would switch the mode off under the other.
    """

    def __init__(self) -> None:
        self._note()

    def _note(self) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        # On the way out these put back the state that they found, whatever was entered since.
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad):
            try:
                yield
            finally:
                self._note()
