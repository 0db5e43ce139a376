"""Whether the ranks make progress, and the reasons why they may not."""
