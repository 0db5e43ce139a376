"""Reads the options of `coordinator run` and `coordinator join`, and prints for their job."""
