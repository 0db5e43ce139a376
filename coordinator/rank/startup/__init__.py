"""The built-in phases."""
