"""From a payload to the value that a parameter asks for, and from a result to messages."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from headrace import _json
from headrace._context import Context
from headrace._errors import ArgumentTypeError, HeadraceError, Reject
from headrace._events import bare, event_of, name_in, taken_by
from headrace._message import IS_TEXT, Message, as_bytes
from headrace._text import decode_text
from headrace._values import members_of

Reader = Callable[[Message], Any]

NAMELESS = "the message has no `name` in its metadata to say which event it is"

_is_json_scalar = re.compile(rb'\s*(?:null|true|false|-?\d[\d.eE+-]*|".*")?\s*').fullmatch


def reader_for(kind: Any) -> Reader | None:
    """What turns a message into a `kind`; None if that is the message itself."""
    if kind is Message:
        return None
    if kind is bytes:
        return attrgetter("payload")
    if kind is str:
        return lambda message: decode_text(message.payload)
    members = [_underlying(member) for member in members_of(bare(kind))]
    if any(map(_holds_text, members)):
        return _text_reader_for(kind, lambda raw: _json.encode(decode_text(raw)))
    if bytes in members:
        return _text_reader_for(kind, _json.encode)
    return json_reader_for(kind)


def json_reader_for(kind: Any) -> Reader:
    """What decodes a message's payload from JSON, as a `kind`."""
    if events := taken_by(kind):
        return _event_reader_for(kind, events)
    decode = _json.decoder_for(kind)
    return lambda message: decode(message.payload)


def _event_reader_for(kind: Any, events: Mapping[str, Any]) -> Reader:
    """What decodes a message as the event that it names, or with no name as `kind`."""
    decoders = {name: _json.decoder_for(each) for name, each in events.items()}
    may_be_none = NoneType in members_of(kind)

    def read(message: Message) -> Any:
        if may_be_none and not message.payload:  # as a Kafka tombstone is
            return None
        try:
            decode = decoders.get(name_in(message.metadata) or "") or _json.decoder_for(kind)
        except ArgumentTypeError:
            raise Reject(NAMELESS) from None
        return decode(message.payload)

    return read


def _text_reader_for(kind: Any, as_json: Callable[[bytes], bytes]) -> Reader:
    """For a type such as `str | None`: `Message.of` sends its text as JSON, and a handler bare."""
    decode = _json.decoder_for(kind)

    def read(message: Message) -> Any:
        if IS_TEXT in message.metadata:
            with suppress(HeadraceError):
                return decode(as_json(message.payload))
        try:
            return decode(message.payload)
        except Reject:
            with suppress(HeadraceError):
                return decode(as_json(message.payload))
            raise

    return read


def _underlying(kind: Any) -> Any:
    kind = bare(kind)
    return _underlying(kind.__supertype__) if hasattr(kind, "__supertype__") else kind


def _holds_text(kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return any(isinstance(value, str) for value in get_args(kind))
    return isinstance(kind, type) and issubclass(kind, str)


def bare_message(value: str | bytes, uuid: str | None, key: str | None) -> Message:
    """A message whose payload is the text or the bytes themselves."""
    payload = value if type(value) is bytes else as_bytes(value)
    metadata = {IS_TEXT: "1"} if _is_json_scalar(payload) else None
    return Message.received(payload, uuid=uuid, key=key, metadata=metadata)


def outputs_of(result: object, source: Message, context: Context) -> Sequence[Message]:
    """The messages to publish for what a function returned."""
    try:
        if isinstance(result, (bytes, str)):
            return [bare_message(result, context.output_uuid(source, 0), source.key)]
        if (parts := _whole_messages_in(result)) is None:
            uuid = context.output_uuid(source, 0)
            return [Message.received(_json.encode(result), uuid=uuid, key=source.key)]
        messages = [part if isinstance(part, Message) else Message.of(part) for part in parts]
    except HeadraceError as error:
        raise unpublishable(error) from None
    return context.fill_in(messages, source)


def _whole_messages_in(result: object) -> Sequence[object] | None:
    """The messages and events that a result is, or is a list of. None if it is a plain value."""
    if _is_whole_message(result):
        return [result]
    if not isinstance(result, (list, tuple)):
        return None
    kinds = [kind is Message or event_of(kind) is not None for kind in set(map(type, result))]
    if all(kinds) or all(map(_is_whole_message, result)):
        return result
    if any(kinds):
        raise ArgumentTypeError("it mixes events or messages with other values: return those alone")
    return None


def _is_whole_message(value: object) -> bool:
    return isinstance(value, Message) or event_of(type(value)) is not None


def unpublishable(error: HeadraceError) -> Reject:
    """The verdict on a result that cannot be encoded."""
    return Reject(f"the function's result cannot be published: {error}")
