"""Payload formats other than JSON."""

from typing import Any, Protocol

from headrace._checks import check_callable
from headrace._events import NAME, event_of, name_in
from headrace._message import Message


class Codec(Protocol):
    """Turns values into messages and back, in place of JSON.

    Raise `BrokerError` while something that it needs is down: messages then wait, and spend no
    attempt. A format that has an event's name in its payload adds the method
    `event_name(message) -> str | None`.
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


def event_name_of(message: Message, codec: Codec | None) -> str | None:
    """Which event the message says that it is."""
    if (name := name_in(message.metadata)) is None and hasattr(codec, "event_name"):
        name = codec.event_name(message)  # type: ignore[union-attr]
    return name


def check_codec(codec: object) -> None:
    """Require a codec, or None."""
    if codec is not None:
        check_callable(
            "a codec's decode", getattr(codec, "decode", None), "message", "type", "topic"
        )
        check_callable("a codec's encode", getattr(codec, "encode", None), "value", "topic")
