"""From a payload to the value that a parameter asks for, and from a result to messages."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from headrace import _json
from headrace._context import Context
from headrace._errors import HeadraceError, Reject
from headrace._message import Message, as_bytes

Reader = Callable[[Message], Any]


def reader_for(kind: Any) -> Reader | None:
    """What turns a message into a `kind`; None if that is the message itself."""
    if kind is Message:
        return None
    if kind is bytes:
        return attrgetter("payload")
    if kind is str:
        return lambda message: message.payload.decode("utf-8", "surrogateescape")
    return json_reader_for(kind)


def json_reader_for(kind: Any) -> Reader:
    """What decodes a message's payload from JSON, as a `kind`."""
    decode = _json.decoder_for(kind)
    return lambda message: decode(message.payload)


def outputs_of(result: object, source: Message, context: Context) -> Sequence[Message]:
    """The messages to publish for what a function returned."""
    if type(result) is not bytes:
        if isinstance(result, Message):
            return context.fill_in([result], source)
        if isinstance(result, (list, tuple)) and all(isinstance(m, Message) for m in result):
            return context.fill_in(result, source)
        try:
            result = as_bytes(result) if isinstance(result, (bytes, str)) else _json.encode(result)
        except HeadraceError as error:
            raise Reject(f"the function's result cannot be published: {error}") from None
    return [Message.received(result, uuid=context.output_uuid(source, 0), key=source.key)]
