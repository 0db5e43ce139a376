"""Gives each fork random generators of its own, except those that an import has seeded."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy.random
import torch

from ...probe.patches import Function, Wrapper, replace

_SEED_AT_IMPORT = torch.initial_seed()
#: The modules whose generator an import has put into a state of its choice, and Python's state.
_seeded: set[object] = set()
_python_state: list[Any] = []


@contextlib.contextmanager
def noting_seeds() -> Iterator[None]:
    """Around the template's imports. Only the call tells a seeded generator from a used one."""

    def noting(module: object) -> Wrapper:
        def wrapper(seed: Function) -> Function:
            def seed_and_note(*args: Any, **kwargs: Any) -> Any:
                is_chosen = next(iter((*args, *kwargs.values())), None) is not None
                (_seeded.add if is_chosen else _seeded.discard)(module)
                return seed(*args, **kwargs)

            return seed_and_note

        return wrapper

    with contextlib.ExitStack() as undo:
        for module in (random, numpy.random):
            for name in ("seed", "setstate", "set_state"):
                replace(module, name, noting(module), undo)
        yield
    _python_state[:] = [random.getstate()]


def reseed() -> None:
    """In a rank. A fork copies NumPy's state and torch's, and Python reseeds its own."""
    if random in _seeded:
        random.setstate(_python_state[0])
    if numpy.random not in _seeded:
        numpy.random.seed()
    if torch.initial_seed() == _SEED_AT_IMPORT:
        torch.default_generator.seed()
