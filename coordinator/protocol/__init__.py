"""Decisions without I/O: messages, the state machine, blame and termination detection."""
