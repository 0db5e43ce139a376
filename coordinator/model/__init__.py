"""What users hold: specs, events, statuses and errors. Every other package may import it."""
