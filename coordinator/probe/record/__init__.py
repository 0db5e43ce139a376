"""Fills the operation log: what a rank issues, and what it waits for."""
