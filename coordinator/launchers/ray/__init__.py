"""Ranks on a Ray cluster. Ray itself is imported only when a group is started."""
