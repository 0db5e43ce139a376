"""Start a group of torch.distributed ranks, and never hang."""
