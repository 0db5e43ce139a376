"""The observer process, of which a job has one on each host."""
