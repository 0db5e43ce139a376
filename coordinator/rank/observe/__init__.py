"""A rank's view of itself: stacks, collectives and transfers."""
