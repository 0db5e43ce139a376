"""The rank runtime."""
