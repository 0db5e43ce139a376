"""The loop that runs the state machine and does its I/O."""
