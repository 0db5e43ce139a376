"""Ranks in the bundles of a placement group, ours or the user's."""
