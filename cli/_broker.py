"""Reaching the broker that a command names."""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import wraps
from typing import Any, TypeVar

import anyio

from headrace import ArgumentError, Backoff, BrokerError
from headrace.admin import Admin
from headrace.backend import retry
from headrace.cli._exit import note
from headrace.cli._target import load_codec
from headrace.pubsub import from_url

T = TypeVar("T")

_RECONNECT = Backoff(maximum=5.0)


@asynccontextmanager
async def connected(
    url: str, store: str | None = None, codec: str | None = None, *, create: bool = False
) -> AsyncIterator[Admin]:
    """The backend at `url`, once it has answered. Only with `create` is a missing file made."""
    if any(each and each.startswith("memory://") for each in (url, store)):
        raise ArgumentError(
            "memory:// lives inside one process, where no command can reach it: give a broker's URL"
        )
    loaded = load_codec(codec) if codec else None
    bus = from_url(url)
    gc.freeze()  # Collecting what the imports made, as at exit, takes a fifth of a quick command.
    async with aclosing(bus), Admin(bus, store, codec=loaded) as admin:
        await admin.check(create=create)
        yield admin


def with_admin(command: Callable[..., Awaitable[T]]) -> Callable[..., T]:
    """Run an async command with an `Admin`, in place of its URL, `--store` and `--codec`."""

    async def run(url: str, store: str | None, codec: str | None, options: Any) -> T:
        async with connected(url, store, codec) as admin:
            return await command(admin, **options)

    @wraps(command)
    def plain(url: str, store: str | None = None, codec: str | None = None, **options: Any) -> T:
        return anyio.run(run, url, store, codec, options)

    return plain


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
