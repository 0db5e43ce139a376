"""A script on nodes: its attempts, restarts, signals and logs. `run.py` is the way in."""
