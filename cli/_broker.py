"""Reaching the broker that a command names."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar, cast

from headrace import ArgumentError, Backoff, BrokerError, HeadraceError
from headrace.backend import ChecksConnection, CreatesStorage, ListsTopics, retry
from headrace.cli._exit import note
from headrace.pubsub import PubSub, from_url

T = TypeVar("T")

_RECONNECT = Backoff(maximum=5.0)


@asynccontextmanager
async def connected(url: str, *, create: bool = False) -> AsyncIterator[PubSub]:
    """The backend at `url`, once it has answered. Only with `create` is a missing file made."""
    if url.startswith("memory://"):
        raise ArgumentError(
            "memory:// lives inside one process, where no command can reach it: give a broker's URL"
        )
    async with aclosing(from_url(url)) as bus:
        if isinstance(bus, CreatesStorage) and not create:
            await bus.check_storage()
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


async def groups_of(bus: object, topic: str, wanted: str | None = None) -> list[str]:
    """The topic's groups, or only `wanted`. Raises if the topic or that group is missing."""
    groups = (await able_to("list its topics", ListsTopics, bus).topics()).get(topic)
    if groups is None:
        raise HeadraceError(f"there is no topic {topic!r}")
    if wanted is not None and wanted not in groups:
        others = ", ".join(map(repr, groups)) or "none"
        raise HeadraceError(f"{topic!r} has no group {wanted!r}: it has {others}")
    return groups if wanted is None else [wanted]


def able_to(action: str, ability: Callable[..., T], bus: object) -> T:
    """The backend, as one that has the ability which the command needs for `action`."""
    if not isinstance(bus, cast(type, ability)):
        raise ArgumentError(
            f"{type(bus).__name__} cannot {action}: it lacks headrace.backend.{ability.__name__}"
        )
    return cast(T, bus)
