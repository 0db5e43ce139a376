"""The operation log: memory that a rank writes, and its agent reads without its help."""
