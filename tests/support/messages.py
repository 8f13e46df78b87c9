"""Messages that tests can count."""

from headrace import Backoff, Message

QUICKLY = Backoff(initial=0.002, maximum=0.01)


def numbered(count, start=0, *, keys=0):
    """Messages whose payloads count up from `start`, spread in turn over that many keys."""
    numbers = range(start, start + count)
    return [Message(str(n), key=f"k{n % keys}" if keys else None) for n in numbers]


def numbers(messages):
    return [int(message.payload) for message in messages]
