"""Messages between ranks. `Peers` is the user's side, and `Post` the rank runtime's."""

from .front import Hold, Peers
from .post import Post
from .reply import Reply

__all__ = ["Hold", "Peers", "Post", "Reply"]
