"""A call on its way back to the engine: its future, and the check that the ranks were in step."""
