"""The coordinator, which runs in the caller's process."""
