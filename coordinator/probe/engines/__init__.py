"""Records the collectives that inference engines run without torch. No engine is imported here."""
