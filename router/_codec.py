"""Payload formats other than JSON, and what their authors need."""

from contextvars import ContextVar
from typing import Any, Protocol

import msgspec

from headrace import _pydantic
from headrace._checks import check_callable
from headrace._errors import ArgumentError, Reject
from headrace._events import NAME, event_of
from headrace._message import Message
from headrace._uuids import random_uuid
from headrace._values import changes

uuid_of_output: ContextVar[str | None] = ContextVar("headrace.output_uuid", default=None)


class Codec(Protocol):
    """Turns values into messages and back, in place of JSON.

    Raise `BrokerError` while something that it needs is down: messages then wait, and spend no
    attempt. It must pickle, for `in_processes`. Two more methods are optional:

    - `check_type(type)` raises `ArgumentTypeError` for a type that it can never decode, and so
      fails the handler's start.
    - `async event_name(message, topic, events) -> str | None` names a message whose metadata does
      not. `events` has the handler's event classes by name.
    """

    async def decode(self, message: Message, type: Any, topic: str) -> Any:
        """The payload as a `type`. Raises `Reject` if it is not one."""

    async def encode(self, value: Any, topic: str) -> Message:
        """A message for `topic`. Pass it through `lowlevel.as_event`."""


def as_event(message: Message, value: object) -> Message:
    """Give the message the name and the key of `value`, if that is an event, and return it."""
    if (event := event_of(type(value))) is not None:
        message.metadata[NAME] = event.name
        message.key = event.key_of(value)
    return message


def output_uuid() -> str:
    """A uuid for the message that is being encoded. For a result, a repeated call repeats it."""
    return uuid_of_output.get() or random_uuid()


def convert(value: object, kind: Any) -> Any:
    """Dicts, lists and scalars as a `kind`. Raises `Reject` if they are not one."""
    try:
        if _pydantic.owns(kind) and (adapter := _pydantic._cached_adapter(kind)):
            return adapter.validate_python(value, strict=False)
        return msgspec.convert(value, kind, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        reason = _pydantic.explain(error) if hasattr(error, "errors") else error
    raise Reject(f"the payload does not fit {getattr(kind, '__name__', kind)}: {reason}")


def check_arrival(sent: object, arrived: object) -> None:
    """Raise `ArgumentError`, naming the field, if a value was read back as another."""
    if arrived != sent and (change := next(changes(sent, arrived), None)):
        raise ArgumentError(f"{type(sent).__name__} would not arrive as it is sent: {change}")


def check_codec(codec: object) -> None:
    """Require a codec, or None."""
    if codec is not None:
        check_callable(
            "a codec's decode", getattr(codec, "decode", None), "message", "type", "topic"
        )
        check_callable("a codec's encode", getattr(codec, "encode", None), "value", "topic")
