"""The command line and the standalone service."""
