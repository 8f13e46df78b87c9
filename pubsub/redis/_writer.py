"""Publishing: what callers offer at the same time goes in one round trip."""

import time
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

from headrace import BrokerError, Message, PublishError
from headrace.backend import Merger, decode_text, encode_text
from headrace.pubsub._delays import is_delayed, with_delay_keys
from headrace.pubsub._splitting import split_to_fit
from headrace.pubsub.redis import _wire
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._scripts import lua, pack
from headrace.pubsub.redis._server import Server

# A script stops the whole server while it runs, so each call is kept to a few milliseconds.
_BATCH_ENTRIES = 1000
_BATCH_BYTES = 4 * 1024 * 1024

_Entry = tuple[Any, ...]
"""A `_wire.Entry`. For a delayed message, then its wait in ms, whether from 1970, and timer."""
_PLAIN = 4

_Part = tuple[list[_Entry], float]
"""Some of one caller's entries, and how much of a batch they fill."""


class Writer:
    """Sends each topic's entries in order, one batch at a time."""

    def __init__(self, server: Server, max_size: int) -> None:
        self._server = server
        self._max_size = max_size
        self._merger = Merger(self._send, share=lambda part: part[1])
        self._delay_merger = Merger(self._send_delayed, share=lambda part: part[1])

    async def publish(self, topic: str, messages: Sequence[Message], any_delayed: bool) -> None:
        """Store the messages, or raise `PublishError`."""
        stored, entries = 0, self.encode(topic, messages, any_delayed)
        runs = [list(run) for _, run in groupby(entries, len)] if any_delayed else [entries]
        for part in [part for run in runs for part in split_to_fit(run, _share_of)]:
            try:
                merger = self._merger if len(part[0][0]) == _PLAIN else self._delay_merger
                count, reason = await merger.call(topic, part)
            except BrokerError as error:
                count, reason = 0, str(error)
            stored += count
            if count < len(part[0]):
                raise PublishError(
                    f"publishing to {topic!r} failed: {reason}", unsent=messages[stored:]
                )

    async def wait_idle(self) -> None:
        """Wait for the publishes under way."""
        await self._merger.wait_idle()
        await self._delay_merger.wait_idle()

    def encode(self, topic: str, messages: Sequence[Message], any_delayed: bool) -> list[_Entry]:
        """The messages as entries. If one can never be stored, all are refused."""
        entries = list(map(_encode_any if any_delayed else _wire.encode, messages))
        if (size := max(_sizes_of(entries), default=0)) > self._max_size:
            reason = f"a message for {topic!r} has {size:,} bytes; max_size is {self._max_size:,}"
            raise PublishError(reason, unsent=messages, permanent=True)
        return entries

    async def _send(self, topic: str, parts: list[_Part]) -> list[tuple[int, str]]:
        """For each part, how many of its entries were stored, and why not all."""
        entries = _entries_in(parts)
        if len(entries) == 1:
            await self._server.call("XADD", topic, "*", *_wire.fields_of(entries[0]), at=topic)
            return [(1, "")]
        payloads = []
        if len(entries[0][2]) >= _wire.LARGE:
            payloads = [entry[2] for entry in entries]
            entries = [(uuid, metadata, b"", key) for uuid, metadata, _, key in entries]
        stored, error = await self._server.run(lua("publish"), [topic], pack(entries), *payloads)
        outcomes, reason = [], f"Redis refused it: {decode_text(error)}"
        for part, _ in parts:
            outcomes.append((count := min(stored, len(part)), reason))
            stored -= count
        return outcomes

    async def _send_delayed(self, topic: str, parts: list[_Part]) -> list[tuple[int, str]]:
        await self._server.run(lua("delay"), delay_keys(topic), pack(_entries_in(parts)))
        return [(len(entries), "") for entries, _ in parts]


def _entries_in(parts: list[_Part]) -> list[_Entry]:
    return list(chain.from_iterable(entries for entries, _ in parts))


def _encode_any(message: Message) -> _Entry:
    if not is_delayed(message):
        return _wire.encode(message)
    entry, at = _wire.encode(with_delay_keys(message, time.time())), message.deliver_at
    wait = 1000 * (at.timestamp() if at else message.delay or 0.0)
    return *entry, wait, at is not None, encode_text(message.timer or "")


def _sizes_of(entries: list[_Entry]) -> list[int]:
    return [len(each[0]) + len(each[1]) + len(each[2]) + len(each[3]) for each in entries]


def _share_of(entries: list[_Entry]) -> float:
    return max(len(entries) / _BATCH_ENTRIES, sum(_sizes_of(entries)) / _BATCH_BYTES)
