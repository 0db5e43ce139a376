"""The states of `Machine`: starting, running, closing, failing and killing."""
