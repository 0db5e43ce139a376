"""Random faults against real processes: `python -m tests.chaos --runs N --seed S`."""
