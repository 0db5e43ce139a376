"""The coordinator's decisions and the messages that carry them. No I/O."""
