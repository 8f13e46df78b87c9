"""Gathering the parts of an album, which Telegram sends as so many updates.

The parts share their chat's key, so the later ones wait behind the call for the first, and that
call looks at them. Nothing marks the last part. An album is taken to be whole when it is full, when
something else follows it, or when no part has come for a while.

A spool keeps back the rest of a key that has failed or has many updates, until those that it gave
out are acked. So the call also asks it for them.
"""

from contextlib import suppress
from itertools import takewhile
from typing import Protocol, runtime_checkable

import anyio

from headrace import BrokerError, Message
from headrace.lowlevel import Delivery, handler_context
from headrace.pubsub.telegram._updates import read_update

_KINDS = ("message", "channel_post", "business_message")
_MOST_BEHIND = 9
# Counting checks, not seconds, leaves a busy event loop the time to fetch.
_INTERVAL = 0.05
_QUIET_CHECKS = 16  # Without a spool, the next poll may be 0.55 s away.
_CHECKS_PER_REQUEST = 6


@runtime_checkable
class _KeepsBack(Protocol):
    async def want_more(self, message: Message, count: int) -> None: ...


async def rest_of_album(delivery: Delivery) -> list[Message]:
    """If the delivery is part of an album, wait for the parts that follow it."""
    if (album := _album_of(delivery.fetched)) is None:
        return []
    context, parts, quiet = handler_context(), list[Message](), 0
    # A handler that is stopping fetches no more, so it leaves the whole album to the next one.
    with context.unless_stopping():
        while True:
            behind, before = delivery.behind(), len(parts)
            parts = list(takewhile(lambda each: _album_of(each) == album, behind))
            if len(parts) != before:
                quiet = 0
            if len(parts) < len(behind) or len(parts) >= _MOST_BEHIND or quiet == _QUIET_CHECKS:
                return parts
            if quiet % _CHECKS_PER_REQUEST == 0 and isinstance(context.subscription, _KeepsBack):
                missing = _MOST_BEHIND - len(parts)
                with suppress(BrokerError):  # The handler's fetch reports it.
                    await context.subscription.want_more(delivery.fetched, missing)
            await anyio.sleep(_INTERVAL)
            quiet += 1


def _album_of(message: Message) -> str | None:
    if b"media_group_id" not in message.payload or not (update := read_update(message.payload)):
        return None
    content = message.json()[update.kind] if update.kind in _KINDS else None
    return content.get("media_group_id") if isinstance(content, dict) else None
