"""A rank's view of itself: its stacks, threads, tasks and exceptions."""
