"""`ps` and `inspect`, which look into groups that other processes run."""
