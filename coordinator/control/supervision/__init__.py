"""The supervisor: keeps a group running, with standbys behind it, and takes calls for it."""
