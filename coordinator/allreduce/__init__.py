"""The custom all-reduce: shared memory on CPU, symmetric memory on CUDA, chosen by a vote."""

from .negotiation import Choice, negotiate
from .reducer import Reducer
from .team import Team

__all__ = ["Choice", "Reducer", "Team", "negotiate"]
