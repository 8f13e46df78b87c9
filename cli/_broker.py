"""Reaching the broker that a command names."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar, cast

from headrace import ArgumentError, Backoff, BrokerError
from headrace.backend import ChecksConnection, retry
from headrace.cli._exit import note
from headrace.pubsub import PubSub, from_url

T = TypeVar("T")

_RECONNECT = Backoff(maximum=5.0)


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[PubSub]:
    """The backend at `url`, once it has answered."""
    if url.startswith("memory://"):
        raise ArgumentError(
            "memory:// lives inside one process, where no command can reach it: give a broker's URL"
        )
    async with aclosing(from_url(url)) as bus:
        if isinstance(bus, ChecksConnection):
            await bus.check_connection()
        yield bus


async def despite_outages(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until the broker answers, with one line at each end of an outage."""
    waited = False

    def failed(error: BrokerError, _failures: int) -> None:
        nonlocal waited
        if not waited:
            note(f"Waiting for the broker: {error}")
        waited = True

    result = await retry(attempt, failed, _RECONNECT)
    if waited:
        note("The broker is back.")
    return result


def able_to(action: str, ability: Callable[..., T], bus: object) -> T:
    """The backend, as one that has the ability which the command needs for `action`."""
    if not isinstance(bus, cast(type, ability)):
        raise ArgumentError(
            f"{type(bus).__name__} cannot {action}: it lacks headrace.backend.{ability.__name__}"
        )
    return cast(T, bus)
