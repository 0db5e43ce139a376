"""How the agent makes processes: by forking a template, or by spawning."""
