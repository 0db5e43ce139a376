"""A rank that runs one script as `python` would. Nothing here imports torch before the script."""
