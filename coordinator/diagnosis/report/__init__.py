"""Evidence and verdicts as text, as JSON and as a timeline."""
