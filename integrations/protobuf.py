"""Bare Protobuf payloads, as Watermill's `ProtoMarshaler` writes them."""

from typing import Any

from headrace import ArgumentError, ArgumentTypeError, Message, Reject
from headrace.lowlevel import as_event, needs_extra

with needs_extra("protobuf"):
    from google.protobuf.message import DecodeError, EncodeError

    from headrace.integrations._generated import class_to_read, complete, is_generated

__all__ = ["Protobuf"]


class Protobuf:
    """A codec for generated Protobuf classes.

    A message's `name` is its event's, or else its Protobuf full name.
    """

    def check_type(self, type: Any) -> None:
        """Refuse all but a generated class, and `Any`, which goes by the message's `name`."""
        if type is not Any and not is_generated(type):
            raise ArgumentTypeError(
                f"the Protobuf codec takes generated classes, not {type!r}. For a union, mark "
                "each class with event(); for raw payloads, take bytes"
            )

    async def decode(self, message: Message, type: Any, topic: str) -> Any:
        """The payload as a `type`. Raises `Reject` if it is not one."""
        self.check_type(type)
        value = class_to_read(type, message.metadata.get("name", ""))()
        try:
            value.ParseFromString(message.payload)
        except (DecodeError, UnicodeError):
            raise Reject(f"the payload is not Protobuf for {value.DESCRIPTOR.full_name}") from None
        return complete(value)

    async def encode(self, value: Any, topic: str) -> Message:
        """`value` as a message. An event also gives its name and its key."""
        self.check_type(type(value))
        try:
            payload = value.SerializeToString()
        except EncodeError as error:
            raise ArgumentError(str(error)) from None
        return as_event(Message(payload, metadata={"name": value.DESCRIPTOR.full_name}), value)
