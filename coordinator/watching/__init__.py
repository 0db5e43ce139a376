"""Watches a job whose ranks somebody else has started."""
