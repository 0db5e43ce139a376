"""The custom all-reduce: shared memory on CPU, symmetric memory on CUDA, chosen by a vote."""

from coordinator.allreduce.negotiation import Choice, negotiate
from coordinator.allreduce.reducer import Reducer
from coordinator.allreduce.team import Team

__all__ = ["Choice", "Reducer", "Team", "negotiate"]
