"""Choosing a backend by URL."""

from collections.abc import AsyncIterator
from typing import Any, Protocol, Self

from headrace._arguments import check_name
from headrace._errors import ArgumentError
from headrace._message import Message
from headrace.backend import Publisher, ReportsBacklog, Subscriber


class PubSub(Publisher, Subscriber, ReportsBacklog, Protocol):
    """What the built-in backends have in common."""

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its place in the topic."""

    async def _groups(self) -> dict[str, list[str]]: ...

    def _history(self, topic: str) -> AsyncIterator[list[Message]]: ...

    async def _written(self, topic: str) -> int: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...


def from_url(url: str, **options: Any) -> PubSub:
    """The backend that `url` names, made with `options`. Nothing connects until it is used.

    `memory://` is a new in-memory backend. `redis://`, `rediss://` and `unix://` are Redis.
    `kafka://[user:password@]host:port[,host:port][?option=value]` is Kafka; `options` override
    those in its query.
    """
    scheme, found, _ = check_name("url", url).partition("://")
    match scheme if found else None:
        case "memory":
            from headrace.pubsub.memory import MemoryPubSub

            return MemoryPubSub(**options)
        case "redis" | "rediss" | "unix":
            from headrace.pubsub.redis import RedisPubSub

            return RedisPubSub(url, **options)
        case "kafka":
            from headrace.pubsub.kafka import KafkaPubSub
            from headrace.pubsub.kafka._url import arguments_in

            return KafkaPubSub(**(arguments_in(url) | options))
    # The URL is not quoted, since it may hold a password.
    raise ArgumentError(
        "the URL must begin with memory://, redis://, rediss://, unix:// or kafka://"
    )
