"""The `coordinator` command. `app.py` has the options, and each subcommand has a file."""
