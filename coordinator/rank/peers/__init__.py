"""Messages between ranks. `Peers` is the user's side, and `Messenger` the runtime's."""
