"""The custom all-reduce: shared memory on CPU, symmetric memory on CUDA, chosen by a vote."""
