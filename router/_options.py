"""A handler's options, and their defaults."""

from collections.abc import Iterable
from types import EllipsisType
from typing import TypedDict, cast

from headrace._backoff import Backoff
from headrace._context import Middleware
from headrace._errors import ArgumentError
from headrace._source import DEFAULT_REDELIVERY, OrderBy, Source, by_key
from headrace.backend import Publisher, Start, Subscriber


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


class Options(ReadingOptions, total=False):
    """All the options of `Router.add_handler`."""

    publish_to: str | None
    publisher: Publisher | None
    atomic: bool


def source_for(
    func: object, topic: str, options: ReadingOptions, *, pubsub: object, default_group: str
) -> Source:
    """The options, with the router's and the function's defaults filled in."""
    subscriber = options.get("subscriber")
    if subscriber is None and (subscriber := cast(Subscriber | None, pubsub)) is None:
        raise ArgumentError(
            f"nothing can read {topic!r}: pass subscriber=, or give the Router a pubsub"
        )
    # A wrapper, such as `in_batches`, suggests the settings that suit it.
    suggested = getattr(func, "__dict__", {}).get("handler_defaults", {})
    group = options.get("group", ...)
    concurrency = options.get("concurrency")
    order_by = options.get("order_by", ...)
    return Source(
        subscriber=subscriber,
        topic=topic,
        group=default_group if group is ... else group,
        start=options.get("start"),
        concurrency=suggested.get("concurrency", 1) if concurrency is None else concurrency,
        order_by=suggested.get("order_by", by_key) if order_by is ... else order_by,
        prefetch=options.get("prefetch"),
        redelivery=options.get("redelivery", DEFAULT_REDELIVERY),
    )
