"""What callers use: `start`, `Group` and `Supervisor`."""
