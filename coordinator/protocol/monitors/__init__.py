"""Decides when to look at the ranks, and adds what only the protocol knows of their steps."""
