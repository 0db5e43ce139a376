"""Nodes that a scheduler has started, and that join the caller's."""
