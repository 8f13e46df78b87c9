"""Reaching the broker that a command names."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

from headrace import Backoff, BrokerError
from headrace._errors import ArgumentError
from headrace.backend import ChecksConnection
from headrace.cli._exit import note
from headrace.pubsub._url import PubSub, from_url

T = TypeVar("T")

_RECONNECT = Backoff(maximum=5.0)


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[PubSub]:
    """The backend at `url`, once it has answered."""
    if url.startswith("memory://"):
        raise ArgumentError(
            "memory:// lives inside one process, where no command can reach it: give a broker's URL"
        )
    async with from_url(url) as bus:
        if isinstance(bus, ChecksConnection):
            await bus.check_connection()
        yield bus


async def despite_outages(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until the broker answers, with one line at each end of an outage."""
    failures = 0
    while True:
        try:
            result = await attempt()
        except BrokerError as error:
            if error.permanent:
                raise
            failures += 1
            if failures == 1:
                note(f"Waiting for the broker: {error}")
            await anyio.sleep(_RECONNECT.delay(failures))
        else:
            if failures:
                note("The broker is back.")
            return result
