"""Where messages come from, and the terms on which they are taken."""

from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from headrace._arguments import check_backend, check_callable, check_count, check_subscription
from headrace._backoff import Backoff
from headrace._errors import ArgumentTypeError
from headrace._message import Message
from headrace.backend import Start, Subscriber, Subscription

OrderBy = Callable[[Message], Hashable | Collection[Hashable] | None]

DEFAULT_REDELIVERY = Backoff()


def by_key(message: Message) -> str | None:
    """The default order."""
    return message.key


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """The checked arguments that a handler and `consume` have in common."""

    subscriber: Subscriber
    topic: str
    group: str | None
    start: Start | None
    concurrency: int
    order_by: OrderBy | None
    prefetch: int | None
    redelivery: Backoff

    def __post_init__(self) -> None:
        check_backend("subscriber", self.subscriber, "subscribe")
        check_subscription(self.topic, self.group, self.start)
        check_count("concurrency", self.concurrency)
        if self.order_by is not None:
            check_callable("order_by, unless None,", self.order_by)
        if self.prefetch is not None:
            check_count("prefetch", self.prefetch)
        if not isinstance(self.redelivery, Backoff):
            raise ArgumentTypeError(f"redelivery must be a Backoff, not {self.redelivery!r}")

    def subscribe(self) -> AbstractAsyncContextManager[Subscription]:
        """Open a subscription on these terms."""
        return self.subscriber.subscribe(self.topic, group=self.group, start=self.start)

    def keys_of(self, message: Message) -> tuple[Hashable, ...]:
        """The distinct keys that order a message."""
        if self.order_by is by_key:
            return (message.key,) if message.key else ()
        if self.order_by is None:
            return ()
        keys = self.order_by(message)
        several = keys if isinstance(keys, list | tuple | set | frozenset) else (keys,)
        return tuple({key for key in several if key is not None and key != ""})
