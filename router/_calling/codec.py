"""From a payload to the value that a parameter asks for, and from a result to messages."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

from headrace import _json
from headrace._context import Context
from headrace._errors import ArgumentTypeError, HeadraceError, Reject
from headrace._events import NAME, marked, taken_by
from headrace._message import Message, as_bytes
from headrace._text import decode_text

Reader = Callable[[Message], Any]


def reader_for(kind: Any) -> Reader | None:
    """What turns a message into a `kind`; None if that is the message itself."""
    if kind is Message:
        return None
    if kind is bytes:
        return attrgetter("payload")
    if kind is str:
        return lambda message: decode_text(message.payload)
    return json_reader_for(kind)


def json_reader_for(kind: Any) -> Reader:
    """What decodes a message's payload from JSON, as a `kind`."""
    if events := taken_by(kind):
        return _event_reader_for(kind, events)
    decode = _json.decoder_for(kind)
    return lambda message: decode(message.payload)


def _event_reader_for(kind: Any, events: Mapping[str, type]) -> Reader:
    """What decodes a message as the event that it names, or with no name as `kind`."""
    decoders = {name: _json.decoder_for(each) for name, each in events.items()}
    may_be_none = NoneType in _json.members_of(kind)

    def read(message: Message) -> Any:
        if may_be_none and not message.payload:  # as a Kafka tombstone is
            return None
        try:
            decode = decoders.get(message.metadata.get(NAME, "")) or _json.decoder_for(kind)
        except ArgumentTypeError:
            raise Reject(
                "the message has no `name` in its metadata to say which event it is"
            ) from None
        return decode(message.payload)

    return read


def outputs_of(result: object, source: Message, context: Context) -> Sequence[Message]:
    """The messages to publish for what a function returned."""
    if type(result) is not bytes:
        parts = (
            result if isinstance(result, (list, tuple)) and type(result) not in marked else [result]
        )
        try:
            if not parts or (_is_whole_message(parts[0]) and all(map(_is_whole_message, parts))):
                messages = [
                    part if isinstance(part, Message) else Message.of(part) for part in parts
                ]
                return context.fill_in(messages, source)
            if marked and not marked.keys().isdisjoint(map(type, parts)):
                raise ArgumentTypeError("it mixes events with other values: return events alone")
            result = as_bytes(result) if isinstance(result, (bytes, str)) else _json.encode(result)
        except HeadraceError as error:
            raise Reject(f"the function's result cannot be published: {error}") from None
    return [Message.received(result, uuid=context.output_uuid(source, 0), key=source.key)]


def _is_whole_message(value: object) -> bool:
    return isinstance(value, Message) or type(value) in marked
