"""What runs on a rank of a vLLM engine."""
