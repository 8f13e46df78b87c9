"""Choosing a backend by URL."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol, Self

from headrace import ArgumentError
from headrace.backend import Publisher, ReportsBacklog, Subscriber
from headrace.lowlevel import check_name

_GROUP = "headrace.backends"
_BUILT_IN = {
    "memory": "headrace.pubsub.memory:_from_url",
    **dict.fromkeys(["redis", "rediss", "unix"], "headrace.pubsub.redis:RedisPubSub"),
    "kafka": "headrace.pubsub.kafka._pubsub:from_url",
    **dict.fromkeys(["amqp", "amqps"], "headrace.pubsub.amqp:AmqpPubSub"),
    "nats": "headrace.pubsub.nats:NatsPubSub",
    "sqlite": "headrace.pubsub.sql._pubsub:sqlite_from_url",
    **dict.fromkeys(["postgresql", "postgres"], "headrace.pubsub.sql:PostgresPubSub"),
}


class PubSub(Publisher, Subscriber, ReportsBacklog, Protocol):
    """What `from_url` gives: a backend that stores messages. Leaving `async with` closes it."""

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its place in the topic."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...


def from_url(url: str, **options: Any) -> PubSub:
    """The backend that `url` names, made with `options`. Nothing connects until it is used.

    `memory://` is a new in-memory backend. `redis://`, `rediss://` and `unix://` are Redis.
    `kafka://[user:password@]host:port[,host:port][?option=value]` is Kafka; `options` override
    those in its query. `sqlite:///file.db` and `postgresql://` are SQL, also with SQLAlchemy's
    `+driver`. `amqp://` and `amqps://` are RabbitMQ, and `nats://` is NATS. Any other scheme is
    looked up in the entry-point group `headrace.backends`.
    """
    scheme, found, _ = check_name("url", url).partition("://")
    if scheme.startswith(("sqlite+", "postgresql+")):
        scheme = scheme.partition("+")[0]
    factories = {name: EntryPoint(name, value, _GROUP) for name, value in _BUILT_IN.items()}
    if not (found and scheme in factories):
        factories = {point.name: point for point in entry_points(group=_GROUP)} | factories
    if not (found and scheme in factories):
        # The URL is not quoted, since it may hold a password.
        raise ArgumentError(f"the URL must begin with one of {'://, '.join(factories)}://")
    backend: PubSub = factories[scheme].load()(url, **options)
    return backend
