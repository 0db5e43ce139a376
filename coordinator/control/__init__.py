"""Runs the protocol in the caller."""
