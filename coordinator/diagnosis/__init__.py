"""Evidence in, verdict out. Pure functions, without I/O."""
