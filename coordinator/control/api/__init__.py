"""What callers use: `start` and `Group`."""
