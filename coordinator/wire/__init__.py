"""Bytes between our processes: frames, channels, authentication and payloads."""
