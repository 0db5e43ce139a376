"""The part that runs inside the ranks of the job, which it must never harm."""
