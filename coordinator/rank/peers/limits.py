"""The limits that docs/messages.md states."""

#: Bytes in one message or reply, pickled.
MESSAGE = 2 << 30
#: What a message counts for beyond its bytes, so that empty ones are bounded too.
OVERHEAD = 1 << 10
#: Bytes sent to one rank and not yet started there, from which a sender outside handlers waits.
WINDOW = 32 << 20
#: The same, from which a handler's send is refused. Handlers never wait, or a cycle could deadlock.
HARD_LIMIT = 4 << 30
#: From this size on, a message is sent from the user's own memory while the peer keeps reading.
UNCOPIED = 4 << 20

#: Plain handlers that run at once on a rank, not counting those that wait for a reply.
RUNNING = 64
#: Plain handlers that wait for a reply on a rank. Each keeps a thread.
BLOCKED = 4096
#: Unfinished handlers on a rank, async ones included.
OPEN = 65536
