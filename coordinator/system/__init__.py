"""What every kind of process needs from Linux: processes, threads, network and its log."""
