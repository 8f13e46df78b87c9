"""Asking a backend for what not every backend can do."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TypeVar, cast

from headrace import ArgumentError, HeadraceError, Message
from headrace.backend import ListsTopics, ReadsHistory

T = TypeVar("T")


class UnableError(ArgumentError):
    """The backend cannot do what was asked."""


def able_to(action: str, ability: Callable[..., T], bus: object) -> T:
    """The backend, as one that has the ability which `action` needs."""
    if not isinstance(bus, cast(type, ability)):
        name = type(inspect.unwrap(bus)).__name__  # type: ignore[arg-type]
        raise UnableError(f"{name} cannot {action}: it lacks headrace.backend.{ability.__name__}")
    return cast(T, bus)


def reader_of(bus: object) -> ReadsHistory:
    """The backend, as one that can read what a topic holds."""
    return able_to("read a topic's history", ReadsHistory, bus)


async def topics_of(bus: object) -> dict[str, list[str]]:
    """Every topic, with its groups."""
    return await able_to("list its topics", ListsTopics, bus).topics()


async def groups_of(bus: object, topic: str, wanted: str | None = None) -> list[str]:
    """The topic's groups, or only `wanted`. Raises if the topic or that group is missing."""
    if (groups := (await topics_of(bus)).get(topic)) is None:
        raise HeadraceError(f"there is no topic {topic!r}")
    if wanted is not None and wanted not in groups:
        others = ", ".join(map(repr, groups)) or "none"
        raise HeadraceError(f"{topic!r} has no group {wanted!r}: it has {others}")
    return groups if wanted is None else [wanted]


@asynccontextmanager
async def reading(
    bus: object, topic: str, since: datetime | None = None, until: datetime | None = None
) -> AsyncIterator[AsyncIterator[list[Message]]]:
    """A topic's history, for a reader that may stop early: it may hold a connection."""
    batches = reader_of(bus).history(topic, since=since, until=until)
    try:
        yield batches
    finally:
        if isinstance(batches, AsyncGenerator):
            await batches.aclose()
