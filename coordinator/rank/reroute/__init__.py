"""`custom_all_reduce="always"`: sends torch's own all-reduce down the fast path."""
