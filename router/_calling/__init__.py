"""From bytes to a function's arguments, and from its result back to messages."""
