"""A job's message as it is stored: one line of JSON, since commands carry only valid text."""

import json
from contextlib import suppress

import msgspec

from headrace import Message
from headrace.backend import decode_text, encode_text
from headrace.lowlevel import escaped

JOB_ID = "job_id"


class _Binary(msgspec.Struct):
    """For a message with bytes that are not UTF-8. JSON has each field in base64."""

    uuid: bytes
    metadata: list[tuple[bytes, bytes]]
    key: bytes | None
    payload: bytes


_encode = msgspec.json.Encoder().encode
_decoder = msgspec.json.Decoder(tuple[str, dict[str, str], str | None, str] | _Binary)


def stored_request(message: Message) -> str:
    """The message's uuid, metadata, key and payload."""
    uuid, metadata, key = message.uuid, message.metadata, message.key
    try:
        return _encode((uuid, metadata, key, message.payload.decode())).decode()
    except (UnicodeError, TypeError):  # The second is for a subclass of `str`.
        pairs = [(encode_text(name), encode_text(value)) for name, value in metadata.items()]
        raw_key = None if key is None else encode_text(key)
        return _encode(_Binary(encode_text(uuid), pairs, raw_key, message.payload)).decode()


def stored_message(request: str, job_id: str) -> Message:
    """The message that `stored_request` was given, with the job's id in its metadata."""
    try:
        fields = _decoder.decode(request)
    except msgspec.DecodeError:  # Version 2 wrote lone surrogates, which only `json` reads.
        fields = json.loads(request)
    if isinstance(fields, _Binary):
        uuid, payload = decode_text(fields.uuid), fields.payload
        metadata = {decode_text(name): decode_text(value) for name, value in fields.metadata}
        key = None if fields.key is None else decode_text(fields.key)
    else:
        uuid, metadata, key, text = fields
        payload = encode_text(text)
    metadata[JOB_ID] = job_id
    return Message.received(payload, uuid=uuid, metadata=metadata, key=key)


def valid_text(text: str) -> str:
    """A key, an owner or a stage as commands take it. Only text that is not UTF-8 is changed."""
    with suppress(UnicodeError):
        return text.encode().decode()
    return escaped(text)
