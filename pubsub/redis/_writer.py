"""Publishing: what callers offer at the same time goes in one round trip."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass
from itertools import chain

from headrace import BrokerError, Message, PublishError
from headrace.pubsub.redis import _scripts, _wire
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._server import Server

# A script stops the whole server while it runs, so each call is kept to a few milliseconds.
_BATCH_ENTRIES = 1000
_BATCH_BYTES = 4 * 1024 * 1024


@dataclass(slots=True)
class _Offer:
    """Part of one caller's messages. `outcome` gets how many were stored, and why not all."""

    entries: list[_wire.Entry]
    size: int
    outcome: asyncio.Future[tuple[int, str]]


class Writer:
    """Sends each topic's entries in order, one batch at a time."""

    def __init__(self, server: Server, retention: Retention, max_size: int) -> None:
        self._server = server
        self._retention = retention
        self._max_size = max_size
        self._offers: dict[str, deque[_Offer]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Store the messages, or raise `PublishError`."""
        stored = 0
        for entries, size in _split(self.encode(topic, messages)):
            count, reason = await self._offer(topic, entries, size)
            stored += count
            if count < len(entries):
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

    async def aclose(self) -> None:
        """Wait for what is being sent."""
        if self._senders:
            await asyncio.wait(self._senders)

    def _offer(
        self, topic: str, entries: list[_wire.Entry], size: int
    ) -> asyncio.Future[tuple[int, str]]:
        loop = asyncio.get_running_loop()
        if topic not in self._offers:
            self._offers[topic] = deque()
            # In a task of its own, so that cancelling one caller does not fail the others.
            sender = loop.create_task(self._send_offers(topic), context=Context())
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        offer = _Offer(entries, size, loop.create_future())
        self._offers[topic].append(offer)
        return offer.outcome

    async def _send_offers(self, topic: str) -> None:
        waiting = self._offers[topic]
        batch: list[_Offer] = []
        reason = "it was cancelled"
        try:
            while batch := _next_batch(waiting):
                values = chain.from_iterable(chain.from_iterable(o.entries for o in batch))
                stored, error = await self._server.run(_scripts.PUBLISH, [topic], *values)
                _report(batch, stored, error and f"Redis refused it: {error.decode()}")
                await self._retention.apply(topic)
        except Exception as error:
            # Those still waiting fail too, or each batch would add a timeout to their wait.
            reason = str(error) if isinstance(error, BrokerError) else repr(error)
        finally:
            del self._offers[topic]
            _report([*batch, *waiting], 0, reason)


def _fits(entries: int, size: int) -> bool:
    return entries <= _BATCH_ENTRIES and size <= _BATCH_BYTES


def _size_of(entry: _wire.Entry) -> int:
    uuid, metadata, payload, key = entry
    return len(uuid) + len(metadata) + len(payload) + len(key)


def _split(entries: list[_wire.Entry]) -> list[tuple[list[_wire.Entry], int]]:
    """Halve the entries until each part fits one call, and give each part with its size."""
    size = sum(map(_size_of, entries))
    if len(entries) <= 1 or _fits(len(entries), size):
        return [(entries, size)] if entries else []
    middle = len(entries) // 2
    return _split(entries[:middle]) + _split(entries[middle:])


def _next_batch(waiting: deque[_Offer]) -> list[_Offer]:
    batch: list[_Offer] = []
    entries = size = 0
    while waiting and (not batch or _fits(entries + len(waiting[0].entries), size)):
        if not (offer := waiting.popleft()).outcome.cancelled():
            batch.append(offer)
            entries += len(offer.entries)
            size += offer.size
    return batch


def _report(offers: list[_Offer], stored: int, reason: str) -> None:
    for offer in offers:
        count = min(stored, len(offer.entries))
        stored -= count
        if not offer.outcome.done():
            offer.outcome.set_result((count, reason))


def _refusal(topic: str, messages: Sequence[Message], problem: str) -> PublishError:
    return PublishError(f"a message for {topic!r} {problem}", unsent=messages, permanent=True)
