"""Events: classes whose instances travel under a name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, TypeVar, get_args, get_origin, is_typeddict

from headrace import _json
from headrace._checks import check_name
from headrace._errors import ArgumentError, ArgumentTypeError, Reject

T = TypeVar("T")

NAME = "name"
"""In metadata: the event's name, where Watermill's CQRS has it."""


def event(name: str, *, key: str | None = None) -> Callable[[type[T]], type[T]]:
    """Marks a dataclass, a msgspec Struct or a pydantic model as an event, but not its subclasses.

    An instance arrives equal to what was sent, or is refused when it is sent.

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
        if key is not None and key not in _fields_of(kind) and not hasattr(kind, key):
            raise ArgumentError(f"event {name!r} has no field {key!r} to take its key from")
        marked[kind] = Event(kind, name, key)
        return kind

    return mark


@dataclass(frozen=True, slots=True)
class Event:
    """What `event` was told of a class."""

    kind: type
    name: str
    key_field: str | None

    def key_of(self, value: object) -> str | None:
        """The key as text, "" if the field is None, and None if the class names no field."""
        if self.key_field is None:
            return None
        key = getattr(value, self.key_field)
        return "" if key is None else str(key.value if isinstance(key, Enum) else key)

    def encode(self, value: object) -> bytes:
        """The value as JSON, provided that it would arrive equal."""
        payload = _json.encode_quietly(value)
        try:
            if (arrived := _json.decoder_for(self.kind)(payload)) == value:
                return payload
            fields = _fields_of(self.kind)
            changed = [f for f in fields if getattr(arrived, f, None) != getattr(value, f, None)]
            reason = f"{', '.join(changed) or 'it'} would change on the way"
        except Reject as error:
            reason = str(error)
        raise ArgumentError(f"event {self.name!r} would not arrive as it is sent: {reason}")


marked: dict[type, Event] = {}


def events_in(annotation: Any) -> dict[str, type]:
    """The event classes anywhere in an annotation, by name. Two of one name are an error."""
    found: dict[str, type] = {}
    add_events(found, *_marked_in(annotation))
    return found


def add_events(found: dict[str, type], *kinds: type) -> None:
    """Add event classes under their names, unless another class has one."""
    for kind in kinds:
        if (other := found.setdefault(name := marked[kind].name, kind)) is not kind:
            raise ArgumentError(
                f"{other.__qualname__} and {kind.__qualname__} are both named {name!r}: give "
                "each event a name of its own"
            )


def taken_by(annotation: Any) -> dict[str, type]:
    """As `events_in`, if the annotation is an event class or a union of them. Otherwise empty."""
    members = [_bare(member) for member in _json.members_of(_bare(annotation))]
    others = [kind for kind in members if not (isinstance(kind, type) and kind in marked)]
    return events_in(annotation) if others in ([], [type(None)]) else {}


def _bare(annotation: Any) -> Any:
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _marked_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation := _bare(annotation), type) and annotation in marked:
        yield annotation
    for part in get_args(annotation):
        yield from _marked_in(part)


def _fields_of(kind: type) -> list[str]:
    for listing in ("__dataclass_fields__", "__struct_fields__", "model_fields", "_fields"):
        if hasattr(kind, listing):
            return list(getattr(kind, listing))
    return []
