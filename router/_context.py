"""A handler's settings, and the state that its parts share."""

import inspect
from collections.abc import (
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import Any, TypedDict, cast

from headrace._backoff import DEFAULT_REDELIVERY, Backoff
from headrace._checks import check_backend, check_callable, check_count, check_subscription
from headrace._codec import Codec, check_codec
from headrace._errors import ArgumentTypeError, LifecycleError, RetryLater
from headrace._log import Log
from headrace._message import Message
from headrace._observer import HandlerInfo, Observer
from headrace._resources import RouterScope
from headrace._tasks import Deadline
from headrace._uuids import derived_uuid, random_uuid
from headrace.backend import ChecksTopicNames, Publisher, Start, Store, Subscriber, Subscription

HandlerFunc = Callable[[Message], Awaitable[Sequence[Message]]]
Middleware = Callable[[HandlerFunc], HandlerFunc]
OrderBy = Callable[[Message], Hashable | Collection[Hashable] | None]
OnFailure = Callable[[Any, Exception], object]

DEFAULT_CLOSE_TIMEOUT = 30.0

_MOST_SKIPPED_NAMES, _LONGEST_NAME = 100, 200


def by_key(message: Message) -> str | None:
    """The default order."""
    return message.key


def _no_store(needer: str) -> Store:
    raise LifecycleError(f"{needer} needs a running router")


class ReadingOptions(TypedDict, total=False):
    """The options of `Router.add_handler` that have nothing to do with outputs."""

    subscriber: Subscriber | None
    group: str | EllipsisType | None
    start: Start | None
    concurrency: int | None
    order_by: OrderBy | EllipsisType | None
    prefetch: int | None
    redelivery: Backoff
    middlewares: Iterable[Middleware]
    on_failure: OnFailure | None
    codec: Codec | None


class Options(ReadingOptions, total=False):
    """All the options of `Router.add_handler`."""

    publish_to: str | None
    publisher: Publisher | None
    atomic: bool


@dataclass(kw_only=True, eq=False)
class Context:
    """The options with their defaults filled in. `lowlevel.HandlerContext` is its public part.

    One with no `subscriber` stands in where no handler runs: a worker process, or a unit test.

    Attributes:
        identity: The group, or for a private reader the name that its group would have had.
        spawn: Starts a task that is cancelled when the handler has drained.
        events: The names of the events that its functions take. Empty if they take any message.
        skipped: How many events were acked because no function takes them.
        closing: Passes when the handler begins to stop.
        overdue: Passes when running calls are out of time.
    """

    name: str = "<no handler>"
    topic: str = "<no topic>"
    identity: str = ""
    subscriber: Subscriber | None = None
    group: str | None = None
    start: Start | None = None
    concurrency: int = 1
    order_by: OrderBy | None = by_key
    prefetch: int | None = None
    redelivery: Backoff = DEFAULT_REDELIVERY
    publisher: Publisher | None = None
    publish_to: str | None = None
    atomic: bool = False
    on_failure: OnFailure | None = None
    close_timeout: float = DEFAULT_CLOSE_TIMEOUT
    router_publisher: Publisher | None = None
    log: Log = field(default_factory=Log)
    middlewares: list[Middleware] = field(default_factory=list)
    observers: list[Observer] = field(default_factory=list)
    start_checks: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    loops: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    spawn: Callable[..., object] | None = None
    subscription: Subscription | None = None
    codec: Codec | None = None
    find_store: Callable[[str], Store] = _no_store
    steps_for: Callable[[Message], Any] | None = None
    in_batches: bool = False
    router_scope: RouterScope = field(default_factory=RouterScope)
    events: Collection[str] = ()
    skipped: int = 0
    skipped_names: set[str] = field(default_factory=set)
    closing: Deadline = field(default_factory=Deadline)
    overdue: Deadline = field(default_factory=Deadline)

    @cached_property
    def info(self) -> HandlerInfo:
        """What users are told of the handler."""
        return HandlerInfo(
            name=self.name,
            group=self.group,
            subscriber_name=_name_of(self.subscriber),
            publisher_name=None if self.publisher is None else _name_of(self.publisher),
            subscribe_topic=self.topic,
            publish_topic=self.publish_to,
            publisher=self.publisher,
        )

    @cached_property
    def private_id(self) -> str:
        """Tells this reader from every other of its name."""
        return random_uuid()

    @property
    def stopping(self) -> bool:
        """Whether the handler has begun to stop."""
        return self.closing.passed

    def check(self) -> None:
        """Require options that can work."""
        check_backend("subscriber", self.subscriber, "subscribe")
        check_subscription(self.topic, self.group, self.start)
        if isinstance(subscriber := cast(object, self.subscriber), ChecksTopicNames):
            subscriber.check_topic_name(self.topic)
        check_codec(self.codec)
        check_count("concurrency", self.concurrency)
        if self.order_by is not None:
            check_callable("order_by, unless None,", self.order_by)
        if self.on_failure is not None:
            check_callable("on_failure", self.on_failure, "handler", "error")
        if self.prefetch is not None:
            check_count("prefetch", self.prefetch)
        if not isinstance(self.redelivery, Backoff):
            raise ArgumentTypeError(f"redelivery must be a Backoff, not {self.redelivery!r}")

    def subscribe(self) -> AbstractAsyncContextManager[Subscription]:
        """Open a subscription with these options."""
        assert self.subscriber is not None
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

    def shared_key_of(self, message: Message) -> str | None:
        """The message's key, if that is among those that order it here. It never raises."""
        if not (key := message.key):
            return None
        try:
            return key if self.order_by is by_key or key in self.keys_of(message) else None
        except Exception:
            return key

    def output_uuid(self, source: Message, index: int) -> str:
        """The uuid of an output that has none. A repeated call repeats it."""
        return derived_uuid(f"{self.identity}\0{source._uuid}\0{index}")

    def fill_in(self, outputs: Sequence[Message], source: Message) -> list[Message]:
        """The outputs, with the source's key and a repeatable uuid where they have none."""
        result: list[Message] = []
        for output in outputs:
            if output._uuid is None or (output.key is None and source.key is not None):
                # A copy, since the function may return the same object from every call.
                output = output._copy_as(output._uuid or self.output_uuid(source, len(result)))
                if output.key is None:
                    output.key = source.key
            result.append(output)
        return result

    def skip_event(self, message: Message, name: str) -> None:
        """Count an event that no function takes, and log the first of each name."""
        self.skipped += 1
        if message._delivery is not None:
            message._delivery.is_skipped = True
        names, name = self.skipped_names, name[:_LONGEST_NAME]
        if name not in names and len(names) < _MOST_SKIPPED_NAMES:
            names.add(name)
            # A log of its own, or the names after the first few would be suppressed.
            self.log._anew().info("skipping events that no function takes", name=name)

    def tell_observers(self, event: str, *details: object) -> None:
        """Call the method named `event` on each observer."""
        for observer in self.observers:
            try:
                getattr(observer, event)(self.info, *details)
            except Exception as error:
                self.log.error("an observer failed", error)

    @contextmanager
    def unless_stopping(self) -> Iterator[None]:
        """Cut a wait short when the handler begins to stop; the message spends no attempt."""
        with self.closing.scope() as scope:
            yield
        if scope.cancelled_caught:
            raise RetryLater(0)


running_context: ContextVar[Context] = ContextVar("headrace.handler")
running_function: ContextVar[str] = ContextVar("headrace.function")
"""Under `by_type`, the name of the function that is being called."""


def current_context() -> Context:
    """The running handler's context, also while its middleware is composed; else a stand-in."""
    return running_context.get(None) or Context()


def current_handler() -> HandlerInfo:
    """The handler whose function or middleware is running. Anywhere else it is an error."""
    if (context := running_context.get(None)) is None:
        raise LifecycleError(
            "no handler is running here: call this from a handler's function or middleware"
        )
    return context.info


def _name_of(backend: object) -> str:
    return type(inspect.unwrap(backend)).__name__  # type: ignore[arg-type]
