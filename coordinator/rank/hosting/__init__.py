"""Where a rank lives: in its own process, on the caller's thread, or in a user's actor."""
