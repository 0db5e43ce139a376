"""The processes on each host: keeper, agent and template."""
