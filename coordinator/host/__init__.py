"""The processes on each host that are not ranks: keeper, agent and template."""
