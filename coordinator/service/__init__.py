"""What `coordinator serve` runs."""
