"""The supervisor's decisions: which groups run, and where each call goes. No I/O."""
