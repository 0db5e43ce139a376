"""`coordinator run` and `coordinator join`: one node's part in a job."""
