"""How the agent gathers evidence on its ranks, from outside."""
