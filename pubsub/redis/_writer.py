"""Publishing: what callers offer at the same time goes in one round trip."""

from collections.abc import Sequence
from itertools import chain

from headrace import BrokerError, Message, PublishError
from headrace.backend import Merger
from headrace.pubsub.redis import _scripts, _wire
from headrace.pubsub.redis._server import Server

# A script stops the whole server while it runs, so each call is kept to a few milliseconds.
# An entry takes four arguments, and ElastiCache Serverless refuses a command with over 3,999.
_BATCH_ENTRIES = 998
_BATCH_BYTES = 4 * 1024 * 1024

_Part = tuple[list[_wire.Entry], float]
"""Some of one caller's entries, and how much of a batch they fill."""


class Writer:
    """Sends each topic's entries in order, one batch at a time."""

    def __init__(self, server: Server, max_size: int) -> None:
        self._server = server
        self._max_size = max_size
        self.merger = Merger(self._send, share=lambda part: part[1])

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Store the messages, or raise `PublishError`."""
        stored = 0
        for part in _split(self.encode(topic, messages)):
            try:
                count, reason = await self.merger.call(topic, part)
            except BrokerError as error:
                count, reason = 0, str(error)
            stored += count
            if count < len(part[0]):
                raise PublishError(
                    f"publishing to {topic!r} failed: {reason}", unsent=messages[stored:]
                )

    def encode(self, topic: str, messages: Sequence[Message]) -> list[_wire.Entry]:
        """The messages as entries. If one can never be stored, all are refused."""
        try:
            entries = [_wire.encode(message) for message in messages]
        except UnicodeEncodeError:
            raise _refusal(topic, messages, "has half a surrogate pair in its text") from None
        if (size := max(map(_size_of, entries), default=0)) > self._max_size:
            raise _refusal(topic, messages, f"has {size:,} bytes; max_size is {self._max_size:,}")
        return entries

    async def _send(self, topic: str, parts: list[_Part]) -> list[tuple[int, str]]:
        """For each part, how many of its entries were stored, and why not all."""
        values = chain.from_iterable(chain.from_iterable(entries for entries, _ in parts))
        stored, error = await self._server.run(_scripts.PUBLISH, [topic], *values)
        outcomes, reason = [], f"Redis refused it: {error.decode()}"
        for entries, _ in parts:
            outcomes.append((count := min(stored, len(entries)), reason))
            stored -= count
        return outcomes


def _size_of(entry: _wire.Entry) -> int:
    uuid, metadata, payload, key = entry
    return len(uuid) + len(metadata) + len(payload) + len(key)


def _split(entries: list[_wire.Entry]) -> list[_Part]:
    """Halve the entries until each part fits one call."""
    share = max(len(entries) / _BATCH_ENTRIES, sum(map(_size_of, entries)) / _BATCH_BYTES)
    if len(entries) <= 1 or share <= 1:
        return [(entries, share)] if entries else []
    middle = len(entries) // 2
    return _split(entries[:middle]) + _split(entries[middle:])


def _refusal(topic: str, messages: Sequence[Message], problem: str) -> PublishError:
    return PublishError(f"a message for {topic!r} {problem}", unsent=messages, permanent=True)
