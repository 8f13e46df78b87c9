"""Events: classes whose instances travel under a name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, TypeVar, get_args, get_origin, is_typeddict

from headrace._checks import check_name
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._values import fields_of, members_of

T = TypeVar("T")

NAME = "name"
"""In metadata: the event's name, where Watermill's CQRS has it."""

# Where CloudEvents has it, on Kafka, NATS and AMQP.
_OTHER_NAMES = ("ce_type", "ce-type", "cloudEvents_type", "cloudEvents:type")


def event(name: str, *, key: str | None = None) -> Callable[[type[T]], type[T]]:
    """Marks a dataclass, a msgspec Struct, a pydantic model or a codec's class as an event.

    A subclass is the same event, unless it is marked itself.

    Args:
        name: What it is published under, so that the class can be renamed.
        key: The field or property whose value is the message's key.
    """
    if isinstance(name, type):
        raise ArgumentTypeError('an event needs a name: write @event("order.paid")')
    check_name("an event's name", name)
    if key is not None:
        check_name("key", key)

    def mark(kind: type[T]) -> type[T]:
        if not isinstance(kind, type) or kind.__eq__ is object.__eq__ or is_typeddict(kind):
            raise ArgumentTypeError(
                f"event {name!r} must be a class whose instances compare with ==: put @event "
                "above @dataclass, a msgspec Struct or a pydantic model"
            )
        if key is not None and not _has_field(kind, key):
            raise ArgumentError(f"event {name!r} has no field {key!r} to take its key from")
        # On the class, so that a decorator which makes it anew, as for slots, keeps the mark.
        kind.__headrace_event__ = Event(name, key)  # type: ignore[attr-defined]
        _cached_event_of.cache_clear()
        return kind

    return mark


@dataclass(frozen=True, slots=True, eq=False)
class Event:
    """What `event` was told of a class."""

    name: str
    key_field: str | None

    def key_of(self, value: object) -> str | None:
        """The key as text, "" if the field is None, and None if the class names no field."""
        if self.key_field is None:
            return None
        key = getattr(value, self.key_field)
        return "" if key is None else str(key.value if isinstance(key, Enum) else key)


# Cached, since a missing attribute is slow to look for on a pydantic class.
_cached_event_of = lru_cache(maxsize=4096)(lambda kind: getattr(kind, "__headrace_event__", None))
event_of: Callable[[Any], Event | None] = _cached_event_of
"""What `event` was told of a class, if it is an event."""


def name_in(metadata: Mapping[str, str]) -> str | None:
    """Which event a message says that it is."""
    return metadata.get(NAME) or next(filter(None, map(metadata.get, _OTHER_NAMES)), None)


def events_in(annotation: Any) -> dict[str, Any]:
    """The event types anywhere in an annotation, by name. Two classes of one name are an error."""
    found: dict[str, Any] = {}
    add_events(found, *_marked_in(annotation))
    return found


def add_events(found: dict[str, Any], *kinds: Any) -> None:
    """Add event types under their names, unless another event has one."""
    for kind in kinds:
        mark = _mark_of(kind)
        assert mark is not None
        if _mark_of(other := found.setdefault(mark.name, kind)) is not mark:
            raise ArgumentError(
                f"{other.__qualname__} and {kind.__qualname__} are both named {mark.name!r}: give "
                "each event a name of its own"
            )


def taken_by(annotation: Any) -> dict[str, Any]:
    """As `events_in`, if the annotation is an event type or a union of them. Otherwise empty."""
    members = [bare(member) for member in members_of(bare(annotation))]
    events = [kind for kind in members if _mark_of(kind)]
    found: dict[str, Any] = {}
    if all(kind in events or kind is type(None) for kind in members):
        add_events(found, *events)
        if len(found) < len(events):
            raise ArgumentError(f"{annotation} has one event twice, and no name tells them apart")
    return found


def bare(annotation: Any) -> Any:
    """The type, without the alias of a `type` statement or `Annotated` around it."""
    annotation = getattr(annotation, "__value__", annotation)
    return bare(get_args(annotation)[0]) if get_origin(annotation) is Annotated else annotation


def _has_field(kind: type, name: str) -> bool:
    if (fields := fields_of(kind)) is not None or hasattr(kind, name):
        return name in (fields or ()) or hasattr(kind, name)
    try:
        return hasattr(kind(), name)  # A generated class may show its fields only on an instance.
    except TypeError:
        return False


def _mark_of(annotation: Any) -> Event | None:
    return (
        event_of(kind) if isinstance(kind := get_origin(annotation) or annotation, type) else None
    )


def _marked_in(annotation: Any) -> Iterator[Any]:
    if _mark_of(annotation := bare(annotation)):
        yield annotation
    else:
        for part in get_args(annotation):
            yield from _marked_in(part)
